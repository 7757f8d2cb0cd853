// Findings as SARIF 2.1.0, which code hosts show beside the lines.
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "guard/core/report.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

using Sarif = nlohmann::ordered_json;

Sarif SarifLocation(const Site& site, const std::string& root) {
  const std::string relative = RelativePath(site.file, root);
  const bool outside = absl::StartsWith(relative, "../");
  std::string uri = outside ? "file://" : "";
  for (const unsigned char byte : outside ? site.file : relative) {
    const bool plain =
        absl::ascii_isalnum(byte) || absl::StrContains("/-._~", static_cast<char>(byte));
    absl::StrAppend(
        &uri, plain ? std::string(1, static_cast<char>(byte)) : absl::StrFormat("%%%02X", byte));
  }
  return {{"physicalLocation",
           {{"artifactLocation", {{"uri", uri}}},
            {"region", {{"startLine", std::max(site.line, 1)}}}}}};
}

Sarif SarifResult(const Finding& finding, const std::string& root) {
  const Explanation& explanation = finding.explanation;
  // Brackets would make a link, and braces a placeholder.
  const std::string text =
      absl::StrReplaceAll(absl::StrCat(explanation.message, "\nFix: ", explanation.hint),
                          {{"\\", "\\\\"}, {"[", "\\["}, {"]", "\\]"}, {"{", "{{"}, {"}", "}}"}});
  Sarif result = {
      {"ruleId", RuleName(finding.rule)},
      {"level", IsAdvice(finding.rule) ? "note" : SeverityName(finding.rule)},
      {"message", {{"text", text}}},
      {"locations", Sarif::array({SarifLocation(finding.site, root)})},
      {"partialFingerprints",
       {{"statement/v1", absl::StrCat(finding.site.function, ":", BareCode(explanation.source))}}},
      {"occurrenceCount", std::max<int64_t>(finding.count, 1)}};
  if (explanation.origin)
    result["relatedLocations"] = Sarif::array({SarifLocation(*explanation.origin, root)});
  if (explanation.known)
    result["suppressions"] =
        Sarif::array({{{"kind", "external"}, {"justification", "It is in the baseline."}}});
  return result;
}

}  // namespace

std::string ToSarif(const Report& report, const std::string& root) {
  Sarif rules = Sarif::array();
  Sarif results = Sarif::array();
  std::set<Rule> listed;
  for (const Finding& finding : report.findings) {
    if (listed.insert(finding.rule).second) rules.push_back({{"id", RuleName(finding.rule)}});
    results.push_back(SarifResult(finding, root));
  }
  const Sarif run = {{"tool", {{"driver", {{"name", "devguard"}, {"rules", rules}}}}},
                     {"results", results}};
  const Sarif log = {{"$schema", "https://json.schemastore.org/sarif-2.1.0.json"},
                     {"version", "2.1.0"},
                     {"runs", Sarif::array({run})}};
  return log.dump(1, ' ', /*ensure_ascii=*/false, Sarif::error_handler_t::replace);
}

}  // namespace devguard
