#include "guard/core/reporting.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "guard/core/report_file.h"
#include "guard/core/runtime.h"

namespace devguard {
namespace {

constexpr size_t kSummaryRows = 10;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Read each time, because workers often learn their rank after start-up.
ProcessIdentity ThisProcess() {
  ProcessIdentity process{getpid(), "", Variable(kClaimVariable)};
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (process.rank.empty()) process.rank = Variable(name);
  }
  return process;
}

void Save(const Report& report) {
  Runtime& runtime = Runtime::Get();
  const std::string& pattern = runtime.options().report;
  const ProcessIdentity process = ThisProcess();
  // Idle workers would leave a file each.
  const bool idle_child =
      report.findings.empty() && report.transfers.empty() && ClaimedByAncestor(pattern, process);
  if (idle_child) return;
  const absl::Status status = WriteReportFile(ReportPath(pattern, process), ToJson(report) + "\n");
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

std::string AbsolutePattern(const std::string& pattern) {
  if (pattern.empty() || pattern.front() == '/') return pattern;
  const std::filesystem::path folder =
      absl::StrReplaceAll(std::filesystem::current_path().string(), {{"%", "%%"}});
  return (folder / pattern).lexically_normal();
}

std::string ReportClaim(const std::string& pattern) { return ClaimReport(pattern, ThisProcess()); }

absl::Status CheckReportPath(const std::string& pattern) {
  return pattern.empty() ? absl::OkStatus() : CheckWritable(ReportPath(pattern, ThisProcess()));
}

void SaveReport() {
  Runtime& runtime = Runtime::Get();
  if (!runtime.options().report.empty() && runtime.Works(Part::kReportFile))
    Save(runtime.Snapshot());
}

void Finish() {
  const Options& options = Runtime::Get().options();
  if (options.mode == Mode::kOff) return;
  SaveReport();
  const Report report = Runtime::Get().Snapshot();
  if (WorthPrinting(report, options.summary))
    std::fprintf(stderr, "%s\n", ToText(report, kSummaryRows).c_str());
}

void FailExitIfStrict() { on_exit(FailIfStrict, nullptr); }

}  // namespace devguard
