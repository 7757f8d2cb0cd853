// Findings as SARIF 2.1.0, which code hosts show beside the lines.
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "guard/base/environment.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/report/report.h"

namespace devguard {
namespace {

using Sarif = nlohmann::ordered_json;

const char* SarifLevel(Rule rule) { return IsAdvice(rule) ? "note" : SeverityName(rule); }

Sarif SarifRule(Rule rule) {
  const RuleRow& text = RowOf(rule);
  return {{"id", text.name},
          {"shortDescription", {{"text", text.title}}},
          {"fullDescription", {{"text", text.description}}},
          {"help", {{"text", text.help}}},
          {"defaultConfiguration", {{"level", SarifLevel(rule)}}}};
}

std::filesystem::path WithoutLinks(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(path, error);
  return error ? path : real;
}

// Names files from the root of the repository that holds `folder`, or else from `folder`.
class Repository {
 public:
  explicit Repository(const std::string& folder) : folder_(WithoutLinks(folder)), root_(folder_) {
    // On a runner without git, GitHub unpacks an archive into its workspace.
    const std::filesystem::path workspace = WithoutLinks(EnvironmentVariable("GITHUB_WORKSPACE"));
    for (auto path = folder_; path.has_relative_path(); path = path.parent_path()) {
      if (path != workspace && !Exists(path / ".git")) continue;
      root_ = path;
      break;
    }
  }

  // Absolute for a file outside. A name that is no file, such as <string>, stays as it is.
  std::string Name(const std::string& file) const {
    const std::filesystem::path path = folder_ / file;
    if (!file.starts_with('/') && !Exists(path)) return file;
    for (const std::filesystem::path& spelling : {WithoutLinks(path), path.lexically_normal()}) {
      if (std::string name = RelativePath(spelling, root_); !name.starts_with("../")) return name;
    }
    return path.lexically_normal();
  }

 private:
  static bool Exists(const std::filesystem::path& path) {
    std::error_code ignored;
    return std::filesystem::exists(path, ignored);
  }

  std::filesystem::path folder_;
  std::filesystem::path root_;
};

Sarif SarifArtifact(const std::string& file, const Repository& repository) {
  const std::string name = repository.Name(file);
  std::string uri = name.starts_with('/') ? "file://" : "";
  for (const unsigned char byte : name) {
    const bool plain =
        absl::ascii_isalnum(byte) || absl::StrContains("/-._~", static_cast<char>(byte));
    absl::StrAppend(
        &uri, plain ? std::string(1, static_cast<char>(byte)) : absl::StrFormat("%%%02X", byte));
  }
  return {{"uri", uri}};
}

Sarif SarifLocation(const Site& site, const Repository& repository) {
  return {{"physicalLocation",
           {{"artifactLocation", SarifArtifact(site.file, repository)},
            {"region", {{"startLine", std::max(site.line, 1)}}}}}};
}

// SARIF counts characters, from 1.
int SarifColumn(absl::string_view line, int bytes) {
  const absl::string_view before = line.substr(0, bytes);
  return 1 + static_cast<int>(std::count_if(before.begin(), before.end(), [](unsigned char byte) {
           return (byte & 0xC0) != 0x80;
         }));
}

Sarif SarifFix(const Patch& patch, const Repository& repository) {
  std::map<std::string, Sarif> by_file;
  for (const TextEdit& edit : patch) {
    Sarif region = {{"startLine", edit.line},
                    {"startColumn", SarifColumn(edit.source, edit.column)},
                    {"endLine", edit.end_line}};
    // An edit of several lines goes to the end of the last, which is SARIF's default.
    if (edit.end_line == edit.line) region["endColumn"] = SarifColumn(edit.source, edit.end_column);
    by_file[edit.file].push_back(
        {{"deletedRegion", region}, {"insertedContent", {{"text", edit.text}}}});
  }
  Sarif changes = Sarif::array();
  for (const auto& [file, replacements] : by_file)
    changes.push_back(
        {{"artifactLocation", SarifArtifact(file, repository)}, {"replacements", replacements}});
  return {{"artifactChanges", changes}};
}

Sarif SarifResult(const Finding& finding, const Repository& repository) {
  const Explanation& explanation = finding.explanation;
  const std::string fix = FormatBriefFix(explanation);
  // Brackets would make a link, and braces a placeholder.
  const std::string text =
      absl::StrReplaceAll(absl::StrCat(explanation.message, fix.empty() ? "" : "\n", fix),
                          {{"\\", "\\\\"}, {"[", "\\["}, {"]", "\\]"}, {"{", "{{"}, {"}", "}}"}});
  Sarif result = {
      {"ruleId", RuleName(finding.rule)},
      {"level", IsAdvice(finding.rule) ? "note" : finding.Severity()},
      {"message", {{"text", text}}},
      {"locations", Sarif::array({SarifLocation(finding.site, repository)})},
      {"partialFingerprints",
       {{"statement/v1", absl::StrCat(finding.site.function, ":", BareCode(explanation.source))}}},
      {"occurrenceCount", std::max<int64_t>(finding.count, 1)}};
  for (const std::optional<Site>& related : {explanation.other_site, explanation.origin}) {
    if (related) result["relatedLocations"].push_back(SarifLocation(*related, repository));
  }
  // A viewer applies these with one click.
  if (IsSafe(explanation.edits))
    result["fixes"] = Sarif::array({SarifFix(explanation.edits, repository)});
  return result;
}

}  // namespace

std::string ToSarif(const Report& report, const std::string& folder) {
  const Repository repository(folder);
  Sarif results = Sarif::array();
  std::set<Rule> broken;
  for (const Finding& finding : report.findings) {
    // GitHub ignores SARIF's suppressions, and would open an alert for it.
    if (finding.explanation.known) continue;
    broken.insert(finding.rule);
    results.push_back(SarifResult(finding, repository));
  }
  Sarif rules = Sarif::array();
  for (const Rule rule : broken) rules.push_back(SarifRule(rule));
  const Sarif run = {{"tool", {{"driver", {{"name", "devguard"}, {"rules", rules}}}}},
                     {"columnKind", "unicodeCodePoints"},
                     {"results", results}};
  const Sarif log = {{"$schema", "https://json.schemastore.org/sarif-2.1.0.json"},
                     {"version", "2.1.0"},
                     {"runs", Sarif::array({run})}};
  return log.dump(1, ' ', /*ensure_ascii=*/false, Sarif::error_handler_t::replace);
}

}  // namespace devguard
