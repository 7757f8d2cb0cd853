#include "bindings/module/report_module.h"

#include <pybind11/stl.h>

#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/process/finish.h"
#include "guard/process/runtime.h"
#include "guard/process/snapshot.h"
#include "guard/report/grouping.h"
#include "guard/timeline/trace_merge.h"

namespace devguard {
namespace {

// Each cell is text, in the order of the page's columns.
py::list LineCells(const Report& report) {
  py::list rows;
  const auto time = [](const std::optional<double>& seconds) {
    return seconds ? FormatSeconds(*seconds) : "-";
  };
  for (const LineCost& line : CostsByLine(report.transfers)) {
    rows.append(py::make_tuple(
        Text(FileAndLine(line.site.file, line.site.line)), line.copies.empty() ? "-" : line.copies,
        FormatBytes(line.bytes), line.syncs, time(line.blocked_seconds),
        time(line.kernel_wait_seconds), time(line.gpu_seconds), time(line.idle_seconds)));
  }
  return rows;
}

py::list FindingRemarks(const Report& report) {
  py::list remarks(report.findings.size());
  for (const Cause& cause : GroupByCause(report)) {
    for (const size_t i : cause.members) {
      remarks[i] = py::make_tuple(IsAdvice(cause.lead.rule) ? DescribeCost(cause.lead) : "",
                                  Text(DescribeWitnesses(report.findings[i], report)),
                                  Text(cause.DescribeOtherSites()), i == cause.members.front());
    }
  }
  return remarks;
}

}  // namespace

void BindReports(py::module_& module) {
  py::class_<Bookmark>(module, "Bookmark").def(py::init(&Bookmark::Now));
  py::class_<Report>(module, "Report")
      .def("json", [](const Report& report) { return ToJson(report); })
      .def("text", [](const Report& report) { return Text(ToText(report, Detail::kFull)); })
      .def("sarif", ToSarif)
      .def("baseline", ToBaseline)
      .def("without_expected",
           [](Report report) {
             std::erase_if(report.findings, [](const Finding& finding) {
               return finding.action == Action::kRaised && !finding.explanation.known;
             });
             return report;
           })
      .def("only_findings",
           [](const Report& report) {
             return Report{
                 .mode = report.mode, .simulated = report.simulated, .findings = report.findings};
           })
      .def("finding_texts",
           [](const Report& report) {
             py::list texts;
             for (const Finding& finding : report.findings)
               texts.append(Text(FormatFinding(finding.rule, finding.site, finding.explanation)));
             return texts;
           })
      .def("line_cells", LineCells)
      .def("finding_remarks", FindingRemarks);
  module.def("report", [](const Bookmark* since) {
    Runtime::Get().timeline_writer().Settle();
    return Snapshot(since);
  });
  module.def("read_report", [](const std::string& text) { return Value(FromJson(text)); });
  module.def("merge_reports", Merge);
  module.def("merge_traces", [](const std::vector<std::string>& inputs, const std::string& output) {
    return Value(MergeTraces(inputs, output));
  });
  module.def("format_seconds", FormatSeconds);
  module.def("format_bytes", FormatBytes);
  module.def("finish", [] {
    ForgetMainThread();
    Finish();
  });
}

}  // namespace devguard
