#include "guard/report/baseline.h"

#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

constexpr int kBaselineVersion = 1;

}  // namespace

std::string ToBaseline(const Report& report, const std::string& root) {
  // Sorted and without line numbers, so that the file changes only when the findings do.
  std::map<std::tuple<std::string, std::string, std::string, std::string>, std::set<int>> lines;
  for (const Finding& finding : report.findings) {
    if (IsAdvice(finding.rule)) continue;
    lines[{RelativePath(finding.site.file, root), finding.site.function, RuleName(finding.rule),
           finding.explanation.source}]
        .insert(finding.site.line);
  }
  nlohmann::ordered_json json = {{"baseline", kBaselineVersion},
                                 {"findings", nlohmann::ordered_json::array()}};
  for (const auto& [key, numbers] : lines) {
    const auto& [file, function, rule, source] = key;
    json["findings"].push_back({{"rule", rule},
                                {"file", file},
                                {"function", function},
                                {"source", source},
                                {"lines", numbers.size()}});
  }
  return json.dump(1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

absl::Status Baseline::Load(absl::string_view text, const std::string& root) {
  std::map<Key, int> listed;
  try {
    const auto json =
        text.empty() ? nlohmann::json::object() : nlohmann::json::parse(text.begin(), text.end());
    if (!text.empty() && json.at("baseline").get<int>() > kBaselineVersion) {
      return absl::FailedPreconditionError("a newer devguard wrote it. Upgrade devguard");
    }
    for (const auto& row : text.empty() ? json : json.at("findings")) {
      listed[{row.at("rule"), row.at("file"), row.at("function"),
              BareCode(row.at("source").get<std::string>())}] += row.value("lines", 1);
    }
  } catch (const nlohmann::json::exception& failure) {
    return absl::DataLossError(absl::StrCat("it is damaged, or no baseline: ", failure.what()));
  }
  root_ = root;
  unclaimed_ = std::move(listed);
  verdicts_.clear();
  return absl::OkStatus();
}

bool Baseline::Covers(Rule rule, const Site& site, absl::FunctionRef<std::string()> source) {
  if (accepts_all_ || unclaimed_.empty()) return accepts_all_;
  if (const auto known = verdicts_.find({rule, site}); known != verdicts_.end())
    return known->second;
  const Key key{RuleName(rule), RelativePath(site.file, root_), site.function, BareCode(source())};
  const auto listed = unclaimed_.find(key);
  return verdicts_.try_emplace({rule, site}, listed != unclaimed_.end() && listed->second-- > 0)
      .first->second;
}

}  // namespace devguard
