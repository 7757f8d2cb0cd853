// host-read: GPU tensors meet numpy. These calls fail before they reach the dispatcher.
#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/step_recording.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/guarded_writes.h"
#include "bindings/repair/operators.h"
#include "bindings/repair/read_only_arrays.h"
#include "bindings/repair/stand_ins.h"
#include "guard/base/format.h"
#include "guard/repair/placement.h"
#include "guard/rules/messages.h"
#include "guard/rules/mixed_devices.h"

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
    return ExplainHostRead(
        facts, ProvenanceOf(facts.place, stack.expression), module.substr(0, module.find('.')),
        FindCure("host_read", stack, [&] { return py::dict("tensor"_a = tensor); }));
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

// A fresh copy has no negative strides and is writable, which torch wants.
py::object AsTensor(py::handle array) {
  return TorchModule().attr("from_numpy")(array.attr("copy")());
}

// The Fix moves the array, but on the CPU numpy would compute. They must agree on the type.
Obstacle PromotionObstacle(py::handle tensor, absl::string_view name, py::handle array,
                           const TensorFacts& facts) {
  if (NumpyLacks(facts.dtype_name)) return Obstacle::kNone;
  const bool divides = absl::StrContains(name, "div");
  const py::object numpys = NumpyResultType(facts, array, divides);
  // In place, a float only rounds, but an integer that should have grown would wrap around.
  if (absl::StartsWith(name, "__i")) {
    const bool fits =
        tensor.attr("is_floating_point")().cast<bool>() || numpys.is(tensor.attr("dtype"));
    return fits ? Obstacle::kNone : Obstacle::kWiderResult;
  }
  // Only the dtype counts, and whether there are dimensions.
  const py::object like = py::module_::import("numpy").attr("ones")(
      array.attr("ndim").cast<int>() == 0 ? py::tuple() : py::tuple(py::make_tuple(1)),
      array.attr("dtype"));
  py::object torchs = TorchModule().attr("result_type")(tensor, AsTensor(like));
  if (divides && !torchs.attr("is_floating_point").cast<bool>() &&
      !torchs.attr("is_complex").cast<bool>())
    torchs = TorchModule().attr("get_default_dtype")();
  return numpys.is(torchs) ? Obstacle::kNone : Obstacle::kOtherResultType;
}

PyObject* RespondToArray(const Call& call, py::handle array) {
  const py::handle tensor = call.self();
  const TensorFacts facts = torch.api.describe(Unwrap(tensor.ptr()));
  Incident incident(Rule::kMixedDevices, PyExc_TypeError);
  const auto explain = [&] {
    return ExplainArrayOperand(facts, FindCure("array_operand", incident.stack(),
                                               [&] { return py::dict("tensor"_a = tensor); }));
  };
  // What numpy would raise a moment later, once torch has declined the array.
  const auto refusal = [&] {
    const InsideGuard inside;
    return PyObject_CallMethod(tensor.ptr(), "numpy", nullptr);
  };
  const auto attempt = [&] {
    return tensor.attr(Text(call.hook().name))(AsTensor(array).attr("to")(tensor.attr("device")));
  };
  try {
    const InsideGuard inside;
    incident.Obstruct(PromotionObstacle(tensor, call.hook().name, array, facts));
  } catch (const py::error_already_set& failure) {
    // One of the two lacks a type, or cannot combine them.
    if (!failure.matches(PyExc_Exception)) throw;
    incident.Obstruct(Obstacle::kOtherResultType);
  }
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
py::object AsInFixedProgram(PyObject* tensor, bool is_forced, py::object array) {
  const Place place = PlaceOf(tensor);
  const Sharing sharing = torch.api.sharing(Unwrap(tensor));
  if (WhereCopied(tensor) != kNowhere) array.attr("setflags")(false);
  // The array is the second user.
  if (place.storage == nullptr || (IsTemporary(tensor) && sharing.users <= 2)) return array;
  if (is_forced) {
    if (IsStandIn(place)) return array.attr("copy")();
    OriginFor(place).aliasing.taken_as_host_copy = true;
  }
  const Origin* origin = FindOrigin(place);
  if (origin != nullptr && origin->aliasing.stand_in == StandIn::kCertain && !sharing.is_foreign)
    return CopyToArray(tensor, /*writable=*/false);
  return array;
}

PyObject* GuardHostArray(const Call& call, PyObject* tensor, bool is_forced) {
  PyObject* result = call.Run();
  if (result == nullptr) return nullptr;
  // After .cpu(), the read works wherever the tensor was made.
  if (const Origin* made = FindOrigin(PlaceOf(tensor)); made && !made->aliasing.taken_as_host_copy)
    ContainAll(Part::kOrigins, [&] {
      RecordStep(Step::kHostRead, call, OperandsOf(call), nullptr, CurrentCallerWithGil());
    });
  // numpy can write to a constant without torch's knowing.
  Origin* origin = FindOrigin(PlaceOf(tensor));
  if (origin != nullptr && origin->lineage.kind == Lineage::kConstant) origin->lineage = {};
  // Once its module is moved, this has to become .cpu().numpy().
  if (origin != nullptr && (origin->aliasing.made_for_parameter || origin->aliasing.detached) &&
      origin->aliasing.stand_in == StandIn::kNo)
    origin->aliasing.taken_as_host_copy = true;
  // Until the first repair, there is only a snapshot to take note of.
  if (!IsInterested(kGuardedWrites) && !is_forced) return result;
  auto array = py::reinterpret_steal<py::object>(result);
  const auto adjust = [&] { array = AsInFixedProgram(tensor, is_forced, array); };
  return InsideGuard::Active() || ContainOrRaise(Part::kGuard, adjust) ? array.release().ptr()
                                                                       : nullptr;
}

// Tensor.numpy(), in which np.asarray() and the libraries that use it end up too.
PyObject* GuardNumpy(const Call& call) {
  if (IsOnHost(call.self())) return GuardHostArray(call, call.self(), IsForced(call));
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
  PyObject* tensor = call.positional().size() == 1 ? call.positional().front() : nullptr;
  if (tensor == nullptr || !IsTensor(tensor)) return call.Run();
  // With device= or copy=, the export makes the copy. See host_snapshots.cc.
  bool is_plain = true;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    is_plain &= position.keyword == nullptr || argument == Py_None;
  });
  if (is_plain && IsOnHost(tensor)) return GuardHostArray(call, tensor, /*is_forced=*/false);
  PyObject* result = call.Run();
  if (result != nullptr || !IsPlainGpuTensor(tensor)) return result;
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
  if (PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy"))
    HookIfPresent(numpy, "from_dlpack", GuardDlpack);
}

}  // namespace

extern constexpr Observer kHostRead = {.install = HookHostReads,
                                       .on_uncaught = NoteOnUncaughtWrite};

}  // namespace devguard
