#include "bindings/host_read.h"

#include "absl/strings/str_split.h"
#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/mixed_devices.h"
#include "bindings/read_only.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

// The module that the user's line called into, or empty if that line reads the tensor itself.
std::string CalledModule(const Stack& stack) {
  for (size_t i = stack.to_site; i-- > 0;) {
    if (stack.frames[i].kind() != CodeKind::kLibrary) continue;
    PyObject* name = PyDict_GetItemString(stack.frames[i].globals(), "__name__");
    return name != nullptr && PyUnicode_Check(name) ? py::cast<std::string>(name) : "";
  }
  return "";
}

// Returns null with torch's error set.
PyObject* CopyToArray(py::handle tensor, const TensorFacts& facts) {
  try {
    py::object host = tensor.attr("detach")().attr("cpu")();
    if (NumpyLacks(facts.dtype_name)) host = host.attr("float")();
    return host.attr("numpy")().release().ptr();
  } catch (py::error_already_set& failure) {
    failure.restore();
    return nullptr;
  }
}

PyObject* RespondToRead(const Call& call, const Error& error) {
  const py::handle tensor = call.self();
  const TensorFacts facts = torch.api.describe(Unwrap(tensor.ptr()));
  const bool unshared = facts.sole_owner && IsTemporary(tensor.ptr());
  Incident incident(Rule::kHostRead, error.type());
  const std::string module = CalledModule(incident.stack());
  const auto explain = [&] {
    const HostReadEvidence evidence = CollectHostReadEvidence(incident.stack(), tensor);
    return ExplainHostRead(facts, HistoryOf(facts.place.storage, incident.stack().spot),
                           module.substr(0, module.find('.')), evidence);
  };
  incident.Obstruct(HostReadObstacle(facts, OnlyReads(module)));
  if (incident.repair() && IsCapturing()) incident.Obstruct(Obstacle::kCapturing);
  if (!incident.repair()) return incident.Raise(error, explain);

  incident.PrepareRepair(explain);
  auto array = py::reinterpret_steal<py::object>(CopyToArray(tensor, facts));
  if (!array) {
    incident.Obstruct(Obstacle::kRetryFailed);
    return incident.Raise(Error::Take(), explain);
  }
  if (!unshared) MakeReadOnly(array);
  incident.Repaired(unshared ? "Copied to the host." : "Copied to the host, read-only.", facts.bytes);
  return array.release().ptr();
}

// What numpy would raise a moment later, once torch has declined the array.
Error ConversionError(py::handle tensor) {
  const Inside inside;
  Py_XDECREF(PyObject_CallMethod(tensor.ptr(), "numpy", nullptr));
  return Error::Take();
}

PyObject* RespondToArray(const Call& call, py::handle array) {
  const py::handle tensor = call.self();
  const TensorFacts facts = torch.api.describe(Unwrap(tensor.ptr()));
  Incident incident(Rule::kMixedDevices, PyExc_TypeError);
  const auto explain = [&] {
    const Suspect stray{py::reinterpret_borrow<py::object>(array), {0}};
    return ExplainArrayOperand(facts, CollectStrayEvidence(incident.stack(), stray, tensor, facts.place.device));
  };
  if (incident.repair() && IsCapturing()) incident.Obstruct(Obstacle::kCapturing);
  if (!incident.repair()) return incident.Raise(ConversionError(tensor), explain);

  incident.PrepareRepair(explain);
  py::object result;
  try {
    // A fresh copy has no negative strides and is writable, which torch wants.
    const py::object upload = py::module_::import("torch").attr("from_numpy")(array.attr("copy")()).attr("to")(tensor.attr("device"));
    result = tensor.attr(call.hook().name)(upload);
  } catch (py::error_already_set& failure) {
    failure.restore();
    incident.Obstruct(Obstacle::kRetryFailed);
    return incident.Raise(Error::Take(), explain);
  }
  Contain(Part::kGuard, [&] {
    incident.Repaired("Migrated to " + DeviceName(facts.place.device) + ".", array.attr("nbytes").cast<int64_t>());
  });
  return result.release().ptr();
}

bool IsPlainGpuTensor(PyObject* tensor) {
  const Place place = PlaceOf(tensor);
  return place.device.is_cuda() && !place.opaque;
}

}  // namespace

PyObject* GuardNumpy(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || !IsPlainGpuTensor(call.self())) return result;
  const Error error = Error::Take();
  const auto stock = [&] { return error.Restore(); };
  // Bad arguments raise a TypeError as well.
  const auto refused = [&] {
    return error.Is(PyExc_TypeError) && !error.passed_through_python() && call.positional().empty() && Guarding();
  };
  return SlowPath([&] { return refused() ? RespondToRead(call, error) : stock(); }, stock);
}

PyObject* GuardArithmetic(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (result != Py_NotImplemented || call.positional().size() != 1) return result;
  // A subclass of ndarray may well know what to do with a GPU tensor.
  PyObject* other = call.positional().front();
  if (!IsPlainArray(other) || !IsPlainGpuTensor(call.self())) return result;
  Py_DECREF(result);
  const auto stock = [] { return Py_NewRef(Py_NotImplemented); };
  return SlowPath([&] { return Guarding() ? RespondToArray(call, other) : stock(); }, stock);
}

}  // namespace devguard
