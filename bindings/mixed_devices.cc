#include "bindings/mixed_devices.h"

#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/lasting_state.h"
#include "bindings/planners.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

bool MayBeMisplaced(const Call& call) {
  std::optional<Device> first;
  bool mixed = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    const Device device = PlaceOf(tensor).device;
    mixed |= first && *first != device;
    first = device;
  });
  return mixed || (first && first->is_cuda() && TakesHostArguments(call.hook().name));
}

// Everything that decides whether torch accepts a mix of devices, and the line that asks.
size_t Signature(const Call& call) {
  const bool is_method = call.self() != nullptr && IsTensor(call.self());
  size_t hash = absl::HashOf(&call.hook(), is_method ? nullptr : call.self(), CurrentSpot());
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    hash = absl::HashOf(hash, position.index, position.keyword, place.device.type, place.device.index, place.dtype,
                        place.scalar, place.empty, place.opaque, Py_TYPE(tensor));
  });
  return hash;
}

// Calls that were refused and then repaired. A refusal costs as much as the copy, so their
// repeats are repaired at once.
struct Refusal {
  Rule rule;
  PyObject* error_type;  // Kept alive.
};

absl::flat_hash_map<size_t, Refusal>& Remembered() {
  static auto* const refusals = new absl::flat_hash_map<size_t, Refusal>;
  return *refusals;
}

Suspect FindSuspect(const Call& call, const Operand& operand) {
  Suspect suspect;
  suspect.storage = operand.tensor.place.storage;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    if (suspect.value.is_none() && place.storage == suspect.storage && place.device == operand.device()) {
      suspect.value = py::reinterpret_borrow<py::object>(tensor);
      suspect.position = position;
    }
  });
  return suspect;
}

Explanation Explain(const Call& call, const Misplacement& found, const Stack& stack) {
  const Suspect stray = FindSuspect(call, found.stray());
  const bool has_anchor = found.plan.anchor >= 0;
  const Suspect anchor = has_anchor ? FindSuspect(call, found.operands[found.plan.anchor]) : Suspect{};
  const StrayEvidence evidence = CollectStrayEvidence(stack, stray, anchor.value, found.stray().destination);
  return ExplainStray({found.op, found.stray(), has_anchor, HistoryOf(stray.storage, stack.spot)}, evidence);
}

std::vector<PyObject*> Uploads(const Call& call, const Misplacement& found) {
  absl::flat_hash_map<void*, bool> uploaded;
  for (const Operand& operand : found.operands) {
    uploaded[operand.tensor.place.storage] |= operand.moves() && operand.device().is_cpu();
  }
  std::vector<PyObject*> tensors;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    if (uploaded[PlaceOf(tensor).storage]) tensors.push_back(tensor);
  });
  return tensors;
}

std::string Outcome(const Misplacement& found, size_t relocated) {
  const std::string device = DeviceName(found.stray().destination);
  if (relocated > 0) return absl::StrFormat("Moved %d lasting tensor%s to %s.", relocated, relocated == 1 ? "" : "s", device);
  return absl::StrFormat(found.stray().written ? "Computed on %s and copied back." : "Migrated to %s.", device);
}

// `error` is absent if the call has not been tried yet.
PyObject* Respond(const Call& call, const Misplacement& found, std::optional<Error> error) {
  PyObject* error_type = error ? error->type() : PyExc_RuntimeError;
  Incident incident(found.plan.rule, error_type);
  const auto explain = [&] { return Explain(call, found, incident.stack()); };
  incident.Obstruct(found.plan.obstacle);
  if (error && call.hook().listwise) incident.Obstruct(Obstacle::kUnrepeatable);
  if (incident.repair() && IsCapturing()) incident.Obstruct(Obstacle::kCapturing);
  LastingState state(incident.stack(), incident.repair() ? Uploads(call, found) : std::vector<PyObject*>{});
  incident.Obstruct(state.obstacle());
  if (!incident.repair()) {
    if (PyObject* result = error ? nullptr : call.Run()) return result;
    return incident.Raise(error ? *error : Error::Take(), explain);
  }

  incident.PrepareRepair(explain);
  const LastingState::Moved moved = state.MoveTo(found.stray().destination, incident.stack().spot);
  int64_t bytes = moved.bytes;
  auto result = py::reinterpret_steal<py::object>(RunMoved(call, bytes));
  if (!result) {
    incident.Obstruct(Obstacle::kRetryFailed);
    return incident.Raise(Error::Take(), explain);
  }
  if (moved.tensors == 0 && Remembered().try_emplace(Signature(call), Refusal{found.plan.rule, error_type}).second) {
    Py_INCREF(error_type);
    call.hook().look_first = true;
  }
  // The call has taken effect, so a failure from here on must not bring the error back.
  Contain(Part::kGuard, [&] { incident.Repaired(Outcome(found, moved.tensors), bytes); });
  return result.release().ptr();
}

// Where only CPU scalars are out of place, the arguments cannot tell why the call failed.
bool BlamesDevices(const Error& error) {
  const std::string text = absl::AsciiStrToLower(error.Text());
  return absl::StrContains(text, "cpu") || absl::StrContains(text, "cuda") || absl::StrContains(text, "device");
}

bool IsRefusal(const Error& error) {
  const absl::string_view type = reinterpret_cast<PyTypeObject*>(error.type())->tp_name;
  return error.Is(PyExc_Exception) && !error.Is(PyExc_Warning) && !error.passed_through_python() &&
         !absl::EndsWith(type, "OutOfMemoryError") && !absl::EndsWith(type, "AcceleratorError");
}

[[gnu::noinline]] PyObject* OnFailure(const Call& call) {
  if (!MayBeMisplaced(call)) return nullptr;
  const Error error = Error::Take();
  const auto stock = [&] { return error.Restore(); };
  return SlowPath(
      [&] {
        if (!IsRefusal(error) || !Guarding()) return stock();
        const std::optional<Misplacement> found = Inspect(call);
        if (!found || (found->plan.doubtful && !BlamesDevices(error))) return stock();
        return Respond(call, *found, error);
      },
      stock);
}

PyObject* RunAndGuard(const Call& call) {
  PyObject* result = call.Run();
  return result != nullptr ? result : OnFailure(call);
}

bool HasMovableParameter(const Call& call) {
  bool found = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    found |= PyObject_TypeCheck(tensor, torch.parameter) && PlaceOf(tensor).device.is_cpu() &&
             torch.api.can_relocate(Unwrap(tensor));
  });
  return found;
}

// Returns nothing if the call needs the full treatment.
std::optional<PyObject*> RepairAgain(const Call& call) {
  const auto known = Remembered().find(Signature(call));
  if (known == Remembered().end() || HasMovableParameter(call)) return std::nullopt;
  Incident incident(known->second.rule, known->second.error_type);
  if (!incident.repair() || incident.is_first() || IsCapturing()) return std::nullopt;
  int64_t bytes = 0;
  PyObject* result = RunMoved(call, bytes);
  if (result != nullptr) incident.Repaired("", bytes);
  return result;
}

[[gnu::noinline]] PyObject* LookFirst(const Call& call) {
  if (!MayBeMisplaced(call)) return call.Run();
  return SlowPath(
      [&] {
        if (const std::optional<PyObject*> repaired = RepairAgain(call)) return *repaired;
        if (!call.hook().listwise || !Guarding()) return RunAndGuard(call);
        PyObject* result = nullptr;
        if (const auto found = RunIfInOrder(call, result)) return Respond(call, *found, std::nullopt);
        return result != nullptr ? result : OnFailure(call);
      },
      [&] { return call.Run(); });
}

}  // namespace

PyObject* GuardOperator(const Call& call) {
  PyObject* result = call.hook().look_first ? LookFirst(call) : RunAndGuard(call);
  if (result != nullptr) Track(call, result);
  return result;
}

bool IsCapturing() {
  static PyObject* const torch_c = py::module_::import("torch._C").release().ptr();
  static PyObject* const name = PyUnicode_InternFromString("_cuda_isCurrentStreamCapturing");
  const auto capturing = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(torch_c, name));
  if (!capturing) throw py::error_already_set();
  return capturing.ptr() == Py_True;
}

}  // namespace devguard
