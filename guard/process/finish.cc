#include "guard/process/finish.h"

#include <unistd.h>

#include <bit>
#include <climits>

#include "guard/base/console.h"
#include "guard/base/replace_file.h"
#include "guard/process/node_ranks.h"
#include "guard/process/outputs.h"
#include "guard/process/runtime.h"
#include "guard/process/snapshot.h"
#include "guard/process/worker_channel.h"
#include "guard/process/worker_reports.h"
#include "guard/report/file.h"

namespace devguard {
namespace {

// The options and the number of findings at the latest write of the report.
std::atomic<const Options*> saved_with = nullptr;
std::atomic<size_t> saved_findings = 0;

void Save(const Report& report) {
  Runtime& runtime = Runtime::Get();
  const std::string& pattern = runtime.options().report;
  if (pattern.empty() || !runtime.Works(Part::kReportFile)) return;
  // Idle workers would leave a file each.
  const bool idle = report.findings.empty() && report.transfers.empty();
  if (idle && BelongsToAncestor(kReportOutput)) return;
  const absl::Status status = WriteOutput(kReportOutput, pattern, ToJson(report) + "\n");
  if (!status.ok()) runtime.Fail(Part::kReportFile, status.message());
  saved_with = &runtime.options();
}

void PrintSummary(const Report& report) {
  const std::optional<Report> shown = LeaveJob(report);
  if (shown && WorthPrinting(*shown, Runtime::Get().options().summary))
    PrintLine(ToText(*shown, Detail::kSummary));
}

void CloseAndReport() {
  Runtime& runtime = Runtime::Get();
  StopListeningToWorkers();
  std::vector<Report> workers = WorkerReports();
  if (runtime.options().mode == Mode::kOff) {
    // A worker may have turned the guard on for itself.
    if (!workers.empty()) PrintSummary(MergeWithWorkers(Snapshot(), std::move(workers)));
    return;
  }
  // Even a run that never used the GPU replaces an older trace.
  if (!BelongsToAncestor(kTimelineOutput)) OpenTimeline();
  runtime.timeline_writer().Close();
  const Report report = Snapshot();
  Save(report);
  if (!HandOverToParent(report)) PrintSummary(MergeWithWorkers(report, std::move(workers)));
}

}  // namespace

void SaveFinding(const Finding& finding) {
  Runtime& runtime = Runtime::Get();
  const Options& options = runtime.options();
  if (options.report.empty() || !runtime.Works(Part::kReportFile)) return;
  const std::string path = OutputPath(kReportOutput, options.report);
  if (IsStreamPath(path)) return;  // It cannot be rewritten, so it only gets the last report.
  const size_t count = runtime.findings().size();
  const bool is_next = saved_findings.exchange(count) + 1 == count && saved_with == &options;
  if (!is_next || std::has_single_bit(count) ||
      !AppendFinding(path, ToJson(ReportOn(finding).findings[0])))
    Save(Snapshot());
}

void Finish() {
  try {
    CloseAndReport();
  } catch (const std::exception& failure) {
    Runtime::Get().Fail(Part::kReportFile, failure.what());
  }
}

}  // namespace devguard
