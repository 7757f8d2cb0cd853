// Findings as SARIF 2.1.0, which code hosts show beside the lines.
#include <filesystem>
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

struct RuleText {
  Rule rule;
  const char* title;
  const char* description;
  const char* help;
};

// GitHub requires all three texts. They are plain text, with no Markdown.
constexpr RuleText kRuleTexts[] = {
    {Rule::kHostRead, "GPU data reaches host code",
     "A tensor or array on the GPU is passed to numpy or to other code that reads host memory.",
     "Copy it to the host first: .cpu() in torch, .get() in CuPy, .to_numpy() in cuDF."},
    {Rule::kMixedDevices, "Operands on different devices",
     "One operation gets operands, gradients or optimizer state from different devices.",
     "Move the stray tensor with .to(device) where it is made. In a module, use register_buffer."},
    {Rule::kCpuArgument, "An argument on the wrong device",
     "Lengths, a generator, RNG state or data to pin are not where the call needs them.",
     "Keep lengths, RNG state and data to pin on the CPU. Make a generator where it draws."},
    {Rule::kMissingDevice, "A device that is not available",
     "The program uses an absent GPU, a checkpoint from one, meta weights, or CUDA after a fork.",
     "Choose the device at run time, pass map_location to torch.load, load meta weights before "
     "use, and start GPU workers with spawn."},
    {Rule::kMissingBackend, "A library built without CUDA",
     "A CPU build of DGL is given a graph or features on the GPU.",
     "Install a CUDA build of DGL that fits your torch, or keep the graph on the CPU."},
    {Rule::kMissingLibrary, "An absent or mismatched CUDA library",
     "A CUDA library or the driver is missing, or has another version than the framework needs.",
     "Run 'devguard doctor', which tells a wrong version from a wrong path."},
    {Rule::kAsyncRace, "A race with a non-blocking copy",
     "The host reads the result, or overwrites the source, of a copy that may still be running.",
     "Synchronize the copy's stream before the access, or drop non_blocking=True."},
    {Rule::kMovedLeaf, "A moved tensor gets no gradient",
     "A move with .to() made a non-leaf of a tensor that was meant to get gradients.",
     "Make the tensor on its device, or move it before it requires grad."},
    {Rule::kCpuFallback, "A framework runs on the CPU",
     "A framework cannot use the GPU, and runs on the CPU or refuses to use CUDA.",
     "Run 'devguard doctor' for the cause, and install a CUDA build that fits the driver."},
    {Rule::kPartitionOrder, "Partitioning reorders rows",
     "Dask sorts a frame by its index, so its rows no longer line up with other arrays.",
     "Pass sort=False to from_pandas or from_cudf."},
    {Rule::kSharedGpu, "Processes share a GPU while another idles",
     "Ranks or workers on one host compute on the same GPU, although they can see an idle one.",
     "Call torch.cuda.set_device with the local rank, or start one Dask worker for each GPU."},
    {Rule::kSyncInLoop, "A wait for the GPU on every step",
     "A call of .item(), a mask, a condition or synchronize() blocks the host in a loop.",
     "Keep the value on the GPU, and read it once after the loop."},
    {Rule::kRepeatedUpload, "The same data is uploaded repeatedly",
     "A line copies the same bytes to the GPU again and again.",
     "Upload it once and keep the copy, for example with register_buffer."},
    {Rule::kRoundTrip, "A download that is uploaded again",
     "Data is copied to the host, and then straight back to the GPU.",
     "Drop the .cpu() and compute on the GPU."},
    {Rule::kBuiltOnHost, "A tensor is built on the host and uploaded",
     "A factory such as zeros or arange runs on the CPU, and its result is copied to the GPU.",
     "Pass device= to the factory."},
    {Rule::kWidenedUpload, "Data is widened before its upload",
     "A cast to a wider type on the host makes the following upload larger than it need be.",
     "Upload first, and cast on the GPU."},
    {Rule::kPageableCopy, "A large copy without pinned memory",
     "Copies of 1 MB or more use pageable host memory, which is slower and blocks the host.",
     "Use pin_memory, and copy with non_blocking=True."},
};
static_assert(std::size(kRuleTexts) == kRuleCount, "Each rule needs a row in kRuleTexts.");

const char* SarifLevel(Rule rule) { return IsAdvice(rule) ? "note" : SeverityName(rule); }

Sarif SarifRule(const RuleText& text) {
  return {{"id", RuleName(text.rule)},
          {"shortDescription", {{"text", text.title}}},
          {"fullDescription", {{"text", text.description}}},
          {"help", {{"text", text.help}}},
          {"defaultConfiguration", {{"level", SarifLevel(text.rule)}}}};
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
    const std::filesystem::path workspace = WithoutLinks(Variable("GITHUB_WORKSPACE"));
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

Sarif SarifLocation(const Site& site, const Repository& repository) {
  const std::string name = repository.Name(site.file);
  std::string uri = name.starts_with('/') ? "file://" : "";
  for (const unsigned char byte : name) {
    const bool plain =
        absl::ascii_isalnum(byte) || absl::StrContains("/-._~", static_cast<char>(byte));
    absl::StrAppend(
        &uri, plain ? std::string(1, static_cast<char>(byte)) : absl::StrFormat("%%%02X", byte));
  }
  return {{"physicalLocation",
           {{"artifactLocation", {{"uri", uri}}},
            {"region", {{"startLine", std::max(site.line, 1)}}}}}};
}

Sarif SarifResult(const Finding& finding, const Repository& repository) {
  const Explanation& explanation = finding.explanation;
  // Brackets would make a link, and braces a placeholder.
  const std::string text =
      absl::StrReplaceAll(absl::StrCat(explanation.message,
                                       explanation.hint.empty() ? "" : "\nFix: ", explanation.hint),
                          {{"\\", "\\\\"}, {"[", "\\["}, {"]", "\\]"}, {"{", "{{"}, {"}", "}}"}});
  Sarif result = {
      {"ruleId", RuleName(finding.rule)},
      {"level", SarifLevel(finding.rule)},
      {"message", {{"text", text}}},
      {"locations", Sarif::array({SarifLocation(finding.site, repository)})},
      {"partialFingerprints",
       {{"statement/v1", absl::StrCat(finding.site.function, ":", BareCode(explanation.source))}}},
      {"occurrenceCount", std::max<int64_t>(finding.count, 1)}};
  if (explanation.origin)
    result["relatedLocations"] = Sarif::array({SarifLocation(*explanation.origin, repository)});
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
  for (const RuleText& text : kRuleTexts) {
    if (broken.contains(text.rule)) rules.push_back(SarifRule(text));
  }
  const Sarif run = {{"tool", {{"driver", {{"name", "devguard"}, {"rules", rules}}}}},
                     {"results", results}};
  const Sarif log = {{"$schema", "https://json.schemastore.org/sarif-2.1.0.json"},
                     {"version", "2.1.0"},
                     {"runs", Sarif::array({run})}};
  return log.dump(1, ' ', /*ensure_ascii=*/false, Sarif::error_handler_t::replace);
}

}  // namespace devguard
