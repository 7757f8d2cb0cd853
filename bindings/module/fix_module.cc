// The part of _native that `devguard fix` uses.
#include "bindings/cpython/frames.h"
#include "bindings/module/parts.h"
#include "guard/fix/agreement.h"
#include "guard/fix/speedup.h"
#include "guard/fix/text_edits.h"
#include "guard/report/report.h"

namespace devguard {
namespace {

// Python has them as tuples, which a run can pickle.
std::vector<Sample> SamplesOf(const py::list& tuples) {
  using Fields = std::tuple<int64_t, double, double, std::optional<uint32_t>, std::string>;
  std::vector<Sample> samples;
  samples.reserve(tuples.size());
  for (const py::handle tuple : tuples) {
    auto [size, precision, last_digit, checksum, elements] = tuple.cast<Fields>();
    samples.push_back({size, precision, last_digit, checksum, std::move(elements)});
  }
  return samples;
}

}  // namespace

void BindFix(py::module_& module) {
  module.def("apply_edits", [](const std::string& text, const py::list& edits) {
    Patch patch;
    for (const py::handle edit : edits) {
      const auto number = [&](const char* name) { return edit.attr(name).cast<int>(); };
      patch.push_back({"", number("line"), number("column"), number("end_line"),
                       number("end_column"), edit.attr("text").cast<std::string>(),
                       edit.attr("source").cast<std::string>()});
    }
    return Value(ApplyEdits(text, std::move(patch)));
  });
  py::class_<Speedup>(module, "Speedup")
      .def_readonly("median", &Speedup::median)
      .def_readonly("lowest", &Speedup::lowest)
      .def_readonly("highest", &Speedup::highest)
      .def_readonly("wins", &Speedup::wins);
  module.def("compare_times", CompareTimes);
  py::class_<EditGains>(module, "EditGains")
      .def_readonly("alone", &EditGains::alone)
      .def_readonly("group", &EditGains::group)
      .def_readonly("together", &EditGains::together)
      .def_readonly("is_settled", &EditGains::is_settled);
  module.def("measure_edits", MeasureEdits);
  module.def("sample_positions", SamplePositions);
  py::class_<Mismatch>(module, "Mismatch")
      .def_readonly("index", &Mismatch::index)
      .def_readonly("position", &Mismatch::position)
      .def_readonly("expected", &Mismatch::expected)
      .def_readonly("found", &Mismatch::found);
  module.def("find_mismatch", [](const py::list& expected, const py::list& found, double leeway) {
    return FindMismatch(SamplesOf(expected), SamplesOf(found), leeway);
  });
  module.def("agree_in_other_pieces", [](const py::list& a, const py::list& b) {
    return AgreeInOtherPieces(SamplesOf(a), SamplesOf(b));
  });
  module.def("format_finding",
             [](const std::string& rule, const std::tuple<std::string, int, std::string>& site,
                const std::string& fields) {
               return Text(FormatFinding(Value(ParseRule(rule)),
                                         {std::get<0>(site), std::get<1>(site), std::get<2>(site)},
                                         ExplanationFromJson(fields)));
             });
  module.def("is_users_file",
             [](const std::string& file) { return KindOfFile(file) == CodeKind::kUser; });
}

}  // namespace devguard
