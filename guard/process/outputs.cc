#include "guard/process/outputs.h"

#include <unistd.h>

#include <climits>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "guard/base/environment.h"
#include "guard/process/node_ranks.h"
#include "guard/process/runtime.h"
#include "guard/report/file.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

constexpr Output kOutputs[] = {kReportOutput, kTimelineOutput};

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

void AnchorOutputs(Options& options) {
  for (const Output& output : kOutputs) {
    std::string& pattern = options.*output.pattern;
    if (pattern.empty() || pattern.front() == '/') continue;
    const std::filesystem::path folder =
        absl::StrReplaceAll(std::filesystem::current_path().string(), {{"%", "%%"}});
    pattern = (folder / pattern).lexically_normal();
  }
}

absl::Status CheckOutputs(const Options& options) {
  if (!options.report.empty() && options.report == options.timeline)
    return absl::InvalidArgumentError("'report' and 'timeline' name the same file.");
  for (const Output& output : kOutputs) {
    const std::string& pattern = options.*output.pattern;
    if (pattern.empty()) continue;
    if (absl::Status status = CheckWritable(OutputPath(output, pattern), output.option);
        !status.ok())
      return status;
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> OutputClaims(const Options& options) {
  std::map<std::string, std::string> claims;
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
  runtime.timeline_writer().Open(pattern, OutputPath(kTimelineOutput, pattern),
                                 DescribeThisProcess().Label());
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
