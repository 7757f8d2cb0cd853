#include "bindings/optimizers.h"

#include "bindings/evidence.h"
#include "bindings/lasting_state.h"
#include "bindings/refusal.h"
#include "bindings/tensors.h"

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

}  // namespace

PyObject* GuardGrouping(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || call.positional().empty()) return result;
  return OnError([&](const Error& error) {
    const StrayState strays = FindStrayState(call.positional().front());
    if (strays.tensors.empty()) return error.Restore();
    const Device device = PlaceOf(strays.parameter).device;
    Incident incident(Rule::kMixedDevices, error.type());
    const auto explain = [&] {
      const Suspect stray{py::reinterpret_borrow<py::object>(strays.tensors.front())};
      return ExplainTensor(incident.stack(), "step", "state", stray, strays.parameter, device);
    };
    incident.ObstructIfCapturing();
    LastingState::Moved moved;
    if (incident.repair()) {
      incident.PrepareRepair(explain);
      moved = LastingState(incident.stack(), strays.tensors).MoveTo(device, incident.stack().spot);
      // The optimizer would write to copies, so state that cannot move cannot be repaired.
      if (!FindStrayState(call.positional().front()).tensors.empty())
        incident.Obstruct(Obstacle::kSharesMemory);
    }
    return incident.Resolve([&] { return error.Restore(); }, explain,
                            {[&] { return Checked(call.Run()); },
                             RelocationOutcome(moved.tensors, device), moved.bytes});
  });
}

}  // namespace devguard
