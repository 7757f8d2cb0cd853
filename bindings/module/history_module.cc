// The graph of steps, for the cures and for `devguard fix`.
#include "bindings/guard/cures.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/step_recording.h"
#include "bindings/module/parts.h"
#include "guard/history/cut.h"

namespace devguard {

void BindHistory(py::module_& module) {
  py::class_<Input>(module, "Input")
      .def_readonly("step", &Input::step)
      .def_readonly("position", &Input::position)
      .def_readonly("is_written", &Input::is_written)
      .def_readonly("is_scalar", &Input::is_scalar)
      .def_readonly("count", &Input::count)
      .def_readonly("bytes", &Input::bytes);
  constexpr const char* kKinds[] = {"unseen",   "result",    "part", "write",
                                    "download", "host read", "fault"};
  py::class_<Step>(module, "Step")
      .def(py::init([](StepId id) { return Steps()[id < Steps().size() ? id : kNoStep]; }))
      .def_property_readonly("kind", [kKinds](const Step& step) { return kKinds[step.kind]; })
      .def_property_readonly("span",
                             [](const Step& step) { return SpanOf(step.caller.expression); })
      .def_property_readonly("is_direct", [](const Step& step) { return step.caller.direct; })
      .def_property_readonly("is_librarys",
                             [](const Step& step) { return step.caller.through_library; })
      .def_property_readonly(
          "inputs",
          [](const Step& step) { return std::vector(step.inputs.begin(), step.inputs.end()); })
      .def_readonly("function", &Step::function)
      .def_readonly("draws", &Step::draws)
      .def_readonly("shares_array", &Step::shares_array)
      .def_readonly("has_all_inputs", &Step::has_all_inputs)
      .def_readonly("count", &Step::count)
      .def_readonly("bytes", &Step::bytes)
      .def_readonly("gradient_bytes", &Step::gradient_bytes);
  module.def("step_count", [] { return Steps().size(); });
  module.def("steps_around", [](StepId id, size_t limit) {
    return id < Steps().size() ? Steps().Around(id, limit) : std::vector<StepId>{};
  });
  module.def("step_of", [](py::handle tensor) {
    const bool is_tensor = torch.loaded() && IsTensor(tensor.ptr());
    const Origin* origin = is_tensor ? FindOrigin(PlaceOf(tensor.ptr())) : nullptr;
    return origin != nullptr ? origin->step : kNoStep;
  });
  module.def("watch_steps", [](py::handle listener) { step_listener = listener.inc_ref().ptr(); });
  module.def("minimum_cut", MinimumCut);
}

}  // namespace devguard
