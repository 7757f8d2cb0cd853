#include "bindings/module/fix_module.h"

#include "bindings/cpython/frames.h"
#include "guard/fix/agreement.h"
#include "guard/fix/speedup.h"
#include "guard/fix/text_edits.h"

namespace devguard {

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
  module.def("count_agreeing", CountAgreeing);
  module.def("agree_in_other_pieces", AgreeInOtherPieces);
  module.def("is_users_file",
             [](const std::string& file) { return KindOfFile(file) == CodeKind::kUser; });
}

}  // namespace devguard
