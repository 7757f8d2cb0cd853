// mixed-devices, for optimizer state.
// The foreach and fused optimizers sort their tensors by device before they run any operator.
#include "absl/algorithm/container.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/refusal.h"

namespace devguard {
namespace {

struct StrayState {
  std::vector<PyObject*> tensors;
  PyObject* parameter = nullptr;  // Of the first.
};

StrayState FindStrayState(PyObject* lists) {
  StrayState found;
  if (!PyList_Check(lists) || PyList_GET_SIZE(lists) == 0 ||
      !PyList_Check(PyList_GET_ITEM(lists, 0)))
    return found;
  PyObject* parameters = PyList_GET_ITEM(lists, 0);
  for (Py_ssize_t column = 1; column < PyList_GET_SIZE(lists); ++column) {
    PyObject* list = PyList_GET_ITEM(lists, column);
    if (!PyList_Check(list) || PyList_GET_SIZE(list) != PyList_GET_SIZE(parameters)) continue;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i) {
      PyObject* parameter = PyList_GET_ITEM(parameters, i);
      PyObject* state = PyList_GET_ITEM(list, i);
      if (!IsTensor(parameter) || !IsTensor(state) || !PlaceOf(parameter).device.is_cuda())
        continue;
      if (!PlaceOf(state).device.is_cpu() || PlaceOf(state).scalar)
        continue;  // Step counters may stay.
      if (found.tensors.empty()) found.parameter = parameter;
      found.tensors.push_back(state);
    }
  }
  return found;
}

// The first argument is a list of lists: the parameters, their gradients, and each kind of state.
PyObject* GuardGrouping(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || call.positional().empty()) return result;
  return OnError([&](const Error& error) {
    const StrayState strays = FindStrayState(call.positional().front());
    if (strays.tensors.empty()) return error.Restore();
    const Device device = PlaceOf(strays.parameter).device;
    Incident incident(Rule::kMixedDevices, error);
    const auto explain = [&] {
      return ExplainMixedCall(
          incident.stack(),
          CallWithStray("step", "state", strays.tensors.front(), strays.parameter, device));
    };
    incident.ObstructIfCapturing();
    // As load_state_dict() would, this gives the optimizer new tensors. The old ones may still be
    // in the checkpoint that they were loaded from.
    py::object copies;
    bool movable = false;
    int64_t bytes = 0;
    if (incident.cares_for_obstacles()) {
      TryExplaining([&] {
        const InsideGuard inside;
        copies = python.optimizer_state_copies(ToPython(incident.stack()),
                                               py::handle(call.positional().front()));
        movable = absl::c_all_of(strays.tensors, [&](PyObject* tensor) {
          return copies.attr("covers")(py::handle(tensor)).cast<bool>();
        });
        for (const py::handle tensor : copies.attr("originals")) {
          movable &= torch.api.can_relocate(Unwrap(tensor.ptr()), 1);
          bytes += torch.api.describe(Unwrap(tensor.ptr())).bytes;
        }
      });
      if (!movable) incident.Obstruct(Obstacle::kSharesMemory);
    }
    const auto attempt = [&] {
      py::object result = Checked(call.RunWithFirst(copies.attr("make")().ptr()));
      copies.attr("commit")();
      return result;
    };
    const size_t count = movable ? py::len(copies.attr("originals")) : 0;
    return incident.Resolve([&] { return error.Restore(); }, explain,
                            {attempt, RelocationOutcome(count, device), bytes});
  });
}

void HookGrouping() {
  for (Hook* hook : HookPrivate(PrivateFunction::kGroupTensorsByDevice, GuardGrouping))
    hook->only_on_failure = true;
}

}  // namespace

extern constexpr Observer kStrayOptimizerState = {.install = HookGrouping};

}  // namespace devguard
