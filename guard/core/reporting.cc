#include "guard/core/reporting.h"

#include <unistd.h>

#include <bit>
#include <climits>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "guard/core/console.h"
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

// The options and the number of findings at the latest write of the report.
std::atomic<const Options*> saved_with = nullptr;
std::atomic<size_t> saved_findings = 0;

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
  saved_with = &runtime.options();
}

void FailIfStrict(int status, void* /*unused*/) noexcept {
  if (status != 0) return;
  Runtime& runtime = Runtime::Get();
  const int failures = runtime.strict_failures();
  try {
    const std::string blindness = runtime.UnreportedBlindness();
    if (failures == 0 && blindness.empty()) return;
    PrintLine(!blindness.empty()
                  ? blindness
                  : absl::StrCat("devguard: exit status 1, because the program swallowed ",
                                 Plural(failures, "strict error")));
  } catch (const std::exception& failure) {
    PrintLine("devguard: ", failure.what());
  }
  std::exit(1);  // glibc carries on with the remaining exit handlers.
}

void CloseAndReport() {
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
  if (shown && WorthPrinting(*shown, options.summary)) PrintLine(ToText(*shown, Detail::kSummary));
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

void SaveFinding(const Finding& finding) {
  Runtime& runtime = Runtime::Get();
  const Options& options = runtime.options();
  if (options.report.empty() || !runtime.Works(Part::kReportFile)) return;
  const size_t count = runtime.findings().size();
  const bool is_next = saved_findings.exchange(count) + 1 == count && saved_with == &options;
  if (!is_next || std::has_single_bit(count) ||
      !AppendFinding(OutputPath(kReportOutput, options.report),
                     ToJson(ReportOn(finding).findings[0])))
    Save(Snapshot());
}

void Finish() {
  try {
    CloseAndReport();
  } catch (const std::exception& failure) {
    Runtime::Get().Fail(Part::kReportFile, failure.what());
  }
}

void FailExitIfStrict() { on_exit(FailIfStrict, nullptr); }

}  // namespace devguard
