#include "guard/process/outputs.h"

#include <unistd.h>

#include <climits>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "guard/base/environment.h"
#include "guard/process/node_ranks.h"
#include "guard/process/runtime.h"
#include "guard/report/file.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

constexpr Output kOutputs[] = {kReportOutput, kTimelineOutput};

struct PathOption {
  std::string Options::*path;
  // Holds the relative path, a line break, and the folder that it was resolved against.
  const char* anchor_variable;
  bool is_pattern;
};

constexpr PathOption kPathOptions[] = {{&Options::report, "_DEVGUARD_ANCHOR_REPORT", true},
                                       {&Options::timeline, "_DEVGUARD_ANCHOR_TIMELINE", true},
                                       {&Options::baseline, "_DEVGUARD_ANCHOR_BASELINE", false},
                                       {&Options::cache, "_DEVGUARD_ANCHOR_CACHE", false}};

std::string& StartFolder() {
  static auto* const folder = new std::string;
  return *folder;
}

// Empty if the working directory has been removed.
std::string AnchorFolder(const PathOption& option, const std::string& path) {
  const std::string inherited = EnvironmentVariable(option.anchor_variable);
  if (absl::string_view folder = inherited; absl::ConsumePrefix(&folder, path + "\n"))
    return absl::StrCat(folder);
  std::error_code ignored;
  return StartFolder().empty() ? std::filesystem::current_path(ignored).string() : StartFolder();
}

// Read each time, because workers often learn their rank after start-up.
std::string Rank() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (std::string rank = EnvironmentVariable(name); !rank.empty()) return rank;
  }
  return "";
}

ProcessIdentity Identity(const Output& output) {
  return {getpid(), Rank(), EnvironmentVariable(output.claim_variable)};
}

}  // namespace

void SetStartFolder(const std::string& folder) { StartFolder() = folder; }

void AnchorOutputs(Options& options) {
  for (const PathOption& option : kPathOptions) {
    std::string& path = options.*option.path;
    // The cache's "~" is expanded later.
    const bool is_in_home = option.path == &Options::cache && path.starts_with('~');
    if (path.empty() || path.front() == '/' || is_in_home) {
      if (path.empty() && options.anchors.contains(option.anchor_variable))
        options.anchors[option.anchor_variable].clear();
      continue;
    }
    std::string folder = AnchorFolder(option, path);
    options.anchors[option.anchor_variable] = absl::StrCat(path, "\n", folder);
    if (option.is_pattern) absl::StrReplaceAll({{"%", "%%"}}, &folder);
    path = (std::filesystem::path(folder) / path).lexically_normal();
  }
}

absl::Status CheckOutputs(const Options& options) {
  std::error_code ignored;
  if (!options.report.empty() && !options.timeline.empty() &&
      std::filesystem::weakly_canonical(options.report, ignored) ==
          std::filesystem::weakly_canonical(options.timeline, ignored))
    return absl::InvalidArgumentError("'report' and 'timeline' name the same file.");
  for (const Output& output : kOutputs) {
    const std::string& pattern = options.*output.pattern;
    if (pattern.empty()) continue;
    if (absl::Status status = CheckOutputFile(output.kind, OutputPath(output, pattern));
        !status.ok())
      return status;
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> OutputClaims(const Options& options) {
  std::map<std::string, std::string> claims = options.anchors;
  for (const Output& output : kOutputs) {
    const std::string& pattern = options.*output.pattern;
    if (!pattern.empty()) claims[output.claim_variable] = ClaimReport(pattern, Identity(output));
  }
  if (std::string job = FindJob(); !job.empty()) claims[kJobVariable] = std::move(job);
  return claims;
}

std::string OutputPath(const Output& output, const std::string& pattern) {
  return ReportPath(pattern, Identity(output));
}

absl::Status WriteOutput(const Output& output, const std::string& pattern, absl::string_view text) {
  return WriteOutputFile(output.kind, OutputPath(output, pattern), text,
                         ReportPath(pattern, {getpid(), Rank()}));
}

Process DescribeThisProcess() {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, sizeof(host) - 1);
  Process process = Runtime::Get().role();
  process.host = host;
  process.pid = getpid();
  if (int rank = 0; absl::SimpleAtoi(Rank(), &rank)) process.rank = rank;
  return process;
}

bool BelongsToAncestor(const Output& output) {
  return ClaimedByAncestor(Runtime::Get().options().*output.pattern, Identity(output));
}

const std::string& DueTimeline() {
  static const auto* const kNone = new std::string;
  const Options& options = Runtime::Get().options();
  const uint32_t step = step_counter.backward_passes();
  const auto& window = options.timeline_steps;
  return !window || (window->first <= step && step <= window->last) ? options.timeline : *kNone;
}

void OpenTimeline() {
  Runtime& runtime = Runtime::Get();
  const std::string& pattern = DueTimeline();
  if (pattern.empty() || runtime.timeline() != nullptr || !runtime.Works(Part::kTimeline)) return;
  const std::string path = OutputPath(kTimelineOutput, pattern);
  // The writer fills the file in place, so a new one gets its permissions here.
  const absl::Status status = access(path.c_str(), F_OK) == 0
                                  ? CheckOutputFile(kTimelineOutput.kind, path)
                                  : WriteOutput(kTimelineOutput, pattern, "");
  if (!status.ok()) return runtime.Fail(Part::kTimeline, status.message());
  runtime.timeline_writer().Open(pattern, path, DescribeThisProcess().Label());
}

void NoteNewTimelineWindow(const Options& next) {
  Runtime& runtime = Runtime::Get();
  const Options& old = runtime.options();
  const auto& window = next.timeline_steps;
  if (window == old.timeline_steps && (!window || next.timeline == old.timeline)) return;
  const uint32_t step = step_counter.backward_passes();
  const bool starts_late = !next.timeline.empty() && step > 0 && (!window || window->first <= step);
  if (starts_late || runtime.timeline_writer().Summary())
    runtime.NoteGap(Part::kTimeline, "it and the times on the GPU cover only some steps");
}

}  // namespace devguard
