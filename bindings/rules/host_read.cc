// host-read: GPU tensors meet numpy. These calls fail before they reach the dispatcher.
#include "guard/rules/host_read.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "bindings/guard/evidence.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/guarded_writes.h"
#include "bindings/repair/operators.h"
#include "bindings/repair/read_only_arrays.h"
#include "bindings/repair/stand_ins.h"
#include "guard/base/format.h"
#include "guard/repair/placement.h"

namespace devguard {
namespace {

std::string ModuleOf(const Frame& frame) {
  PyObject* name = PyDict_GetItemString(frame.globals(), "__name__");
  return name != nullptr && PyUnicode_Check(name) ? py::cast<std::string>(name) : "";
}

// The module that the user's line called into, or empty if that line reads the tensor itself.
std::string CalledModule(const Stack& stack) {
  for (size_t i = stack.to_site; i-- > 0;) {
    if (stack.frames[i].kind() == CodeKind::kLibrary) return ModuleOf(stack.frames[i]);
  }
  return "";
}

// numpy has no other way to read a GPU tensor, so its handlers are no fallbacks. They only hide the
// fault, as when array_equal() returns False.
Stack WithoutNumpysHandlers(Stack stack) {
  for (size_t i = stack.to_site; i-- > 0;) {
    const Frame& frame = stack.frames[i];
    if (frame.kind() != CodeKind::kLibrary || !frame.has_handlers() ||
        !absl::StartsWith(ModuleOf(frame), "numpy."))
      continue;
    stack.frames.erase(stack.frames.begin() + i);
    --stack.to_site;
  }
  return stack;
}

// A refusal would be swallowed here, and no gradient can pass through a comparison anyway.
bool IsComparedByNumpy(const Stack& stack) {
  return absl::c_any_of(stack.frames, [](const Frame& frame) {
    const std::string function = Utf8(py::handle(frame.code()).attr("co_name"));
    return (function == "array_equal" || function == "array_equiv") &&
           absl::StartsWith(ModuleOf(frame), "numpy.");
  });
}

PyObject* RespondToRead(py::handle tensor, const Error& error) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor.ptr()));
  const bool unshared = facts.sole_owner && IsTemporary(tensor.ptr());
  const Stack stack = Stack::Capture();
  Incident incident(Rule::kHostRead, error.type(), WithoutNumpysHandlers(stack), &error);
  const std::string module = CalledModule(stack);
  const auto explain = [&] {
    return ExplainHostRead(facts, HistoryOf(facts.place, stack.expression),
                           module.substr(0, module.find('.')),
                           CollectHostReadEvidence(stack, tensor));
  };
  incident.Obstruct(HostReadObstacle(facts, OnlyReads(module) || IsComparedByNumpy(stack)));
  incident.ObstructIfCapturing();
  if (incident.repair() && !unshared) SetInterest(kGuardedWrites, Interest::kWrites);
  return incident.Resolve(
      [&] { return error.Restore(); }, explain,
      {[&] { return CopyToArray(tensor, unshared); },
       unshared ? "Copied to the host." : "Copied to the host, read-only.", facts.bytes});
}

// The dtype that numpy gives the result. With the tensor on the CPU, numpy would compute it.
py::object NumpyResultType(const TensorFacts& tensor, py::handle array, bool divides) {
  const py::object empty = py::module_::import("numpy").attr("empty");
  const py::object result =
      empty(0, tensor.dtype_name)
          .attr(divides ? "__truediv__" : "__mul__")(empty(0, array.attr("dtype")));
  return TorchModule().attr(result.attr("dtype").attr("name"));
}

py::object ComputeWithArray(py::handle tensor, absl::string_view name, py::handle array,
                            const TensorFacts& facts) {
  // A fresh copy has no negative strides and is writable, which torch wants.
  const py::object host = TorchModule().attr("from_numpy")(array.attr("copy")());
  const py::object moved = host.attr("to")(tensor.attr("device"));
  if (NumpyLacks(facts.dtype_name)) return tensor.attr(Text(name))(moved);
  const bool divides = absl::StrContains(name, "div");
  const py::object dtype = NumpyResultType(facts, array, divides);
  const py::object operand = moved.attr("to")(dtype);
  if (absl::StartsWith(name, "__i")) return tensor.attr(Text(name))(operand);
  return tensor.attr("to")(dtype).attr(Text(name))(operand);
}

// In place, a float only rounds, but an integer that should have grown would wrap around.
bool OutgrowsTarget(py::handle tensor, absl::string_view name, py::handle array,
                    const TensorFacts& facts) {
  return absl::StartsWith(name, "__i") && !tensor.attr("is_floating_point")().cast<bool>() &&
         !NumpyResultType(facts, array, absl::StrContains(name, "div")).is(tensor.attr("dtype"));
}

PyObject* RespondToArray(const Call& call, py::handle array) {
  const py::handle tensor = call.self();
  const TensorFacts facts = torch.api.describe(Unwrap(tensor.ptr()));
  Incident incident(Rule::kMixedDevices, PyExc_TypeError);
  const auto explain = [&] {
    const Suspect stray{py::reinterpret_borrow<py::object>(array), {0}};
    return ExplainArrayOperand(
        facts, CollectStrayEvidence(incident.stack(), stray, tensor, facts.place.device));
  };
  // What numpy would raise a moment later, once torch has declined the array.
  const auto refusal = [&] {
    const InsideGuard inside;
    return PyObject_CallMethod(tensor.ptr(), "numpy", nullptr);
  };
  const auto attempt = [&] { return ComputeWithArray(tensor, call.hook().name, array, facts); };
  if (OutgrowsTarget(tensor, call.hook().name, array, facts))
    incident.Obstruct(Obstacle::kWiderResult);
  incident.ObstructIfCapturing();
  return incident.Resolve(refusal, explain,
                          {attempt, "Migrated to " + DeviceName(facts.place.device) + ".",
                           array.attr("nbytes").cast<int64_t>()});
}

bool IsPlainGpuTensor(PyObject* tensor) {
  const Place place = PlaceOf(tensor);
  return place.device.is_cuda() && !place.opaque;
}

bool IsForced(const Call& call) {
  bool forced = false;
  call.ForEachArgument(
      [&](PyObject* argument, Call::Position /*position*/) { forced |= argument == Py_True; });
  return forced;
}

// `array` has the memory of a CPU tensor. Returns what it would be in the fixed program.
py::object AsInFixedProgram(const Call& call, py::object array) {
  const Place place = PlaceOf(call.self());
  const Sharing sharing = torch.api.sharing(Unwrap(call.self()));
  if (WhereCopied(call.self()) != kNowhere) array.attr("setflags")(false);
  // The array is the second user.
  if (place.storage == nullptr || (IsTemporary(call.self()) && sharing.users <= 2)) return array;
  if (IsForced(call)) {
    if (IsStandIn(place)) return array.attr("copy")();
    OriginFor(place).aliasing.taken_as_host_copy = true;
  }
  const Origin* origin = FindOrigin(place);
  if (origin != nullptr && origin->aliasing.stand_in == StandIn::kCertain && !sharing.is_foreign)
    return CopyToArray(call.self(), /*writable=*/false);
  return array;
}

PyObject* GuardHostArray(const Call& call) {
  PyObject* result = call.Run();
  if (result == nullptr) return nullptr;
  // numpy can write to a constant without torch's knowing.
  Origin* origin = FindOrigin(PlaceOf(call.self()));
  if (origin != nullptr && origin->lineage.kind == Lineage::kConstant) origin->lineage = {};
  // Once its module is moved, this has to become .cpu().numpy().
  if (origin != nullptr && (origin->aliasing.made_for_parameter || origin->aliasing.detached) &&
      origin->aliasing.stand_in == StandIn::kNo)
    origin->aliasing.taken_as_host_copy = true;
  // Until the first repair, there is only a snapshot to take note of.
  if (!IsInterested(kGuardedWrites) && !IsForced(call)) return result;
  auto array = py::reinterpret_steal<py::object>(result);
  const auto adjust = [&] { array = AsInFixedProgram(call, array); };
  return InsideGuard::Active() || ContainOrRaise(Part::kGuard, adjust) ? array.release().ptr()
                                                                       : nullptr;
}

// Tensor.numpy(), in which np.asarray() and the libraries that use it end up too.
PyObject* GuardNumpy(const Call& call) {
  if (IsOnHost(call.self())) return GuardHostArray(call);
  PyObject* result = call.Run();
  if (result != nullptr || !IsPlainGpuTensor(call.self())) return result;
  return OnError([&](const Error& error) {
    // Bad arguments raise a TypeError as well.
    const bool refused =
        error.Is(PyExc_TypeError) && !error.passed_through_python() && call.positional().empty();
    return refused ? RespondToRead(call.self(), error) : error.Restore();
  });
}

// np.from_dlpack().
PyObject* GuardDlpack(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || call.positional().size() != 1) return result;
  PyObject* tensor = call.positional().front();
  if (!IsTensor(tensor) || !IsPlainGpuTensor(tensor)) return nullptr;
  return OnError([&](const Error& error) {
    const bool refused = !error.passed_through_python() && BlamesDevices(error.Text());
    return refused ? RespondToRead(tensor, error) : error.Restore();
  });
}

// The arithmetic operators, whose second operand may be a numpy array.
[[gnu::hot]] PyObject* GuardArithmetic(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (result != Py_NotImplemented || call.positional().size() != 1) return result;
  // A subclass of ndarray may well know what to do with a GPU tensor.
  PyObject* other = call.positional().front();
  if (!IsPlainArray(other) || !IsPlainGpuTensor(call.self())) return result;
  Py_DECREF(result);
  return SlowPath([&] { return RespondToArray(call, other); },
                  [] { return Py_NewRef(Py_NotImplemented); });
}

void HookHostReads() {
  HookRequired(TensorBaseType(), "numpy", GuardNumpy);
  for (const char* name :
       {"__add__", "__sub__", "__mul__", "__truediv__", "__div__", "__mod__", "__matmul__",
        "__iadd__", "__isub__", "__imul__", "__idiv__", "__imod__"}) {
    if (Hook* hook = HookIfPresent(TensorBaseType().ptr(), name, GuardArithmetic))
      hook->plain = true;
  }
  if (PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy")) {
    if (Hook* hook = HookIfPresent(numpy, "from_dlpack", GuardDlpack)) hook->only_on_failure = true;
  }
}

}  // namespace

extern constexpr Observer kHostRead = {.install = HookHostReads,
                                       .on_uncaught = NoteOnUncaughtWrite};

}  // namespace devguard
