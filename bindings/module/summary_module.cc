// What pytest and notebooks need to sum up a test run or a cell.
#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/module/parts.h"
#include "guard/base/printable.h"
#include "guard/process/runtime.h"
#include "guard/process/snapshot.h"
#include "guard/process/worker_reports.h"
#include "guard/report/grouping.h"

namespace devguard {
namespace {

Report ReportWithWorkers(const Bookmark* since) {
  Notify<&Observer::catch_up>();
  Runtime::Get().timeline_writer().Settle();
  std::vector<Report> workers = WorkerReports(since == nullptr ? 0 : since->worker_messages);
  // Dask's workers report through their scheduler, and would count twice.
  std::erase_if(workers, [](const Report& report) {
    return report.processes.empty() || !report.processes.front().worker.empty();
  });
  return MergeWithWorkers(Snapshot(since), std::move(workers));
}

bool IsShownIn(absl::string_view text, const Finding& finding) {
  return absl::StrContains(text, FormatFinding(finding.rule, finding.site, {}));
}

// The terminal's summary, after each fault that the reader has not already met in `shown`.
std::string Summarize(const Report& report, const std::string& shown) {
  std::string text;
  for (const Cause& cause : GroupByCause(report)) {
    const Finding& lead = cause.lead;
    const auto is_shown = [&](size_t i) { return IsShownIn(shown, report.findings[i]); };
    if (IsWordedAtExit(lead.rule) || lead.explanation.known ||
        absl::c_any_of(cause.members, is_shown))
      continue;
    absl::StrAppend(&text, FormatFinding(lead.rule, lead.site, lead.explanation), "\n");
  }
  return text + ToText(report, Detail::kSummary);
}

}  // namespace

void BindSummaries(py::module_& module) {
  module.def("report_with_workers", ReportWithWorkers);
  module.def("with_run_seconds", [](Report report, double seconds) {
    report.run_seconds = seconds;
    return report;
  });
  module.def("is_worth_printing",
             [](const Report& report) { return WorthPrinting(report, Summary::kAuto); });
  module.def("shows_finding", [](const Report& report, const std::string& text) {
    return absl::c_any_of(report.findings,
                          [&](const Finding& finding) { return IsShownIn(text, finding); });
  });
  module.def("summarize", [](const Report& report, const std::string& shown) {
    return Text(Printable(Summarize(report, shown)));
  });
}

}  // namespace devguard
