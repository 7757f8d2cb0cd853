#include "guard/core/reporting.h"

#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "guard/core/job.h"
#include "guard/core/report_file.h"
#include "guard/core/runtime.h"
#include "guard/core/snapshot.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

constexpr Output kOutputs[] = {kReportOutput, kTimelineOutput};

// Read each time, because workers often learn their rank after start-up.
std::string Rank() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (std::string rank = Variable(name); !rank.empty()) return rank;
  }
  return "";
}

ProcessIdentity Identity(const Output& output) {
  return {getpid(), Rank(), Variable(output.claim_variable)};
}

void Save(const Report& report) {
  Runtime& runtime = Runtime::Get();
  const std::string& pattern = runtime.options().report;
  if (pattern.empty() || !runtime.Works(Part::kReportFile)) return;
  // Idle workers would leave a file each.
  const bool idle = report.findings.empty() && report.transfers.empty();
  if (idle && ClaimedByAncestor(pattern, Identity(kReportOutput))) return;
  const absl::Status status =
      WriteReportFile(OutputPath(kReportOutput, pattern), ToJson(report) + "\n");
  if (!status.ok()) runtime.Fail(Part::kReportFile, status.message());
}

void FailIfStrict(int status, void* /*unused*/) {
  const int failures = Runtime::Get().strict_failures();
  if (status != 0 || failures == 0) return;
  std::fprintf(stderr, "devguard: exit status 1, because the program swallowed %d strict error%s\n",
               failures, failures == 1 ? "" : "s");
  std::exit(1);  // glibc carries on with the remaining exit handlers.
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

void SaveReport() {
  if (!Runtime::Get().options().report.empty()) Save(Snapshot());
}

void Finish() {
  Runtime& runtime = Runtime::Get();
  const Options& options = runtime.options();
  if (options.mode == Mode::kOff) return;
  // Even a run that never used the GPU replaces an older trace.
  if (!ClaimedByAncestor(options.timeline, Identity(kTimelineOutput)))
    runtime.timeline_writer().Open();
  runtime.timeline_writer().Close();
  const Report report = Snapshot();
  Save(report);
  const std::optional<Report> shown = LeaveJob(report);
  if (shown && WorthPrinting(*shown, options.summary))
    std::fprintf(stderr, "%s\n", ToText(*shown, Detail::kSummary).c_str());
}

void FailExitIfStrict() { on_exit(FailIfStrict, nullptr); }

}  // namespace devguard
