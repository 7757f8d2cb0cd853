// The part of _native that hands out reports and checks budgets.
#include <pybind11/stl.h>

#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/module/parts.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/base/printable.h"
#include "guard/base/replace_file.h"
#include "guard/process/finish.h"
#include "guard/process/outputs.h"
#include "guard/process/runtime.h"
#include "guard/process/snapshot.h"
#include "guard/report/grouping.h"
#include "guard/timeline/trace_merge.h"

namespace devguard {
namespace {

// The fields of `Line` in reports/costs.py.
py::list LinesForPage(const std::vector<LineCost>& lines) {
  using py::literals::operator""_a;
  py::list rows;
  for (const LineCost& line : lines) {
    rows.append(
        py::dict("file"_a = Text(line.site.file), "line"_a = line.site.line,
                 "function"_a = Text(line.site.function), "kinds"_a = line.copies,
                 "copies"_a = line.copy_count, "syncs"_a = line.syncs, "bytes"_a = line.bytes,
                 "lost"_a = line.lost_seconds, "blocked"_a = line.blocked_seconds,
                 "kernel_wait"_a = line.kernel_wait_seconds, "copying"_a = line.gpu_seconds,
                 "idle"_a = line.idle_seconds, "in_loop"_a = line.in_loop,
                 "in_training"_a = line.in_training, "inside"_a = LinesForPage(line.inside)));
  }
  return rows;
}

// The fields of `Card` in reports/cards.py that the terminal shows too.
py::list CausesForPage(const Report& report) {
  using py::literals::operator""_a;
  py::list rows;
  for (const Cause& cause : GroupByCause(report)) {
    const Finding& lead = cause.lead;
    rows.append(py::dict("members"_a = cause.members, "title"_a = RowOf(lead.rule).title,
                         "notable"_a = cause.notable || !IsAdvice(lead.rule),
                         "seconds"_a = lead.Cost(),
                         "cost"_a = IsWordedAtExit(lead.rule) ? DescribeCost(lead) : "",
                         "other_sites"_a = Text(cause.DescribeOtherSites()),
                         "witnesses"_a = Text(DescribeWitnesses(lead, report))));
  }
  return rows;
}

void BindOutputFiles(py::module_& module) {
  module.def("set_start_folder", SetStartFolder);
  module.def("output_patterns", [](const Options& options) {
    return py::make_tuple(Text(options.report), Text(options.timeline));
  });
  module.def("check_output", [](const std::string& kind, const std::string& path) {
    Check(CheckOutputFile(Value(ParseOutputKind(kind)), path));
  });
  module.def("write_output",
             [](const std::string& kind, const std::string& path, const std::string& text) {
               Check(WriteOutputFile(Value(ParseOutputKind(kind)), path, text));
             });
  module.def("replace_file", [](const std::string& path, const std::string& content) {
    if (const int error = ReplaceFile(path, content); error != 0) {
      errno = error;
      Checked(PyErr_SetFromErrnoWithFilename(PyExc_OSError, path.c_str()));
    }
  });
  module.def("printable", [](const std::string& text) { return py::bytes(Printable(text)); });
}

}  // namespace

void BindReports(py::module_& module) {
  BindOutputFiles(module);
  py::class_<Bookmark>(module, "Bookmark").def(py::init(&Bookmark::Now));
  py::class_<Report>(module, "Report")
      .def("json", [](const Report& report) { return ToJson(report); })
      .def("text",
           [](const Report& report) { return Text(Printable(ToText(report, Detail::kFull))); })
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
      .def_static("short_path", [](const std::string& file) { return Text(ShortPath(file)); })
      .def("counts", DescribeCounts)
      .def("causes", CausesForPage)
      .def("line_costs",
           [](const Report& report) { return LinesForPage(CostsByLine(report.transfers)); });
  module.def("report", [](const Bookmark* since) {
    Notify<&Observer::catch_up>();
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
    Notify<&Observer::catch_up>();
    Notify<&Observer::at_exit>();
    ForgetMainThread();
    Finish();
  });
}

}  // namespace devguard
