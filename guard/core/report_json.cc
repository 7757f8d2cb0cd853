#include <nlohmann/json.hpp>

#include "guard/core/report.h"

namespace devguard {
namespace {

using Json = nlohmann::ordered_json;

Json Value(double number) { return number; }

Json Value(const Site& site) {
  return {{"file", site.file}, {"line", site.line}, {"function", site.function}};
}

Json Value(const Edit& edit) {
  return {{"file", edit.file},
          {"line", edit.line},
          {"last_line", edit.last_line},
          {"insert", edit.insert}};
}

template <typename T>
Json Value(const std::optional<T>& maybe) {
  return maybe ? Value(*maybe) : Json();
}

Json Value(const Finding& finding) {
  const Explanation& explanation = finding.explanation;
  return {{"rule", RuleName(finding.rule)},
          {"severity", SeverityName(finding.rule)},
          {"action", ActionName(finding.action)},
          {"site", Value(finding.site)},
          {"origin", Value(explanation.origin)},
          {"source", explanation.source},
          {"message", explanation.message},
          {"hint", explanation.hint},
          {"edit", Value(explanation.edit)},
          {"outcome", explanation.outcome},
          {"count", finding.count},
          {"bytes", finding.bytes}};
}

Json Value(const Transfer& transfer) {
  return {{"site", Value(transfer.site)},
          {"kind", TransferKindName(transfer.kind)},
          {"count", transfer.count},
          {"bytes", transfer.bytes},
          {"blocked_seconds", Value(transfer.blocked_seconds)},
          {"gpu_seconds", nullptr}};
}

Json Value(const Gap& gap) { return {{"part", gap.part}, {"reason", gap.reason}}; }

template <typename T>
Json Value(const std::vector<T>& items) {
  Json array = Json::array();
  for (const T& item : items) array.push_back(Value(item));
  return array;
}

}  // namespace

const char* ActionName(Action action) {
  constexpr const char* kNames[] = {"migrated", "raised", "observed"};
  return kNames[static_cast<int>(action)];
}

std::string ToJson(const Report& report) {
  const Json json = {{"schema", Report::kSchema},
                     {"mode", ModeName(report.mode)},
                     {"pid", report.pid},
                     {"simulated", report.simulated},
                     {"run_seconds", report.run_seconds},
                     {"findings", Value(report.findings)},
                     {"transfers", Value(report.transfers)},
                     {"unavailable", Value(report.unavailable)}};
  return json.dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace devguard
