#include "bindings/operators.h"

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "bindings/missing_device.h"
#include "bindings/planners.h"
#include "bindings/refusal.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"

namespace devguard {
namespace {

struct DeviceSurvey {
  // Not inlined: one copy of this loop is fewer cache lines than one for each kind of argument.
  [[gnu::hot, gnu::noinline]] void Add(PyObject* argument) {
    ForEachTensor(argument, [this](PyObject* tensor) {
      const Device device = DeviceOf(tensor);
      mixed |= last && *last != device;
      last = device;
    });
  }

  std::optional<Device> last;
  bool mixed = false;
};

[[gnu::hot, gnu::flatten]] bool HasMisfitTensors(const Call& call) {
  DeviceSurvey survey;
  call.ForEachArgument(
      [&](PyObject* argument, Call::Position /*position*/) { survey.Add(argument); });
  return survey.mixed || (call.hook().takes_host_data && survey.last && survey.last->is_cuda());
}

bool NamesDevice(const Call& call) {
  bool found = call.hook().copies;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    found |= PyObject_TypeCheck(argument, torch.generator) || Py_IS_TYPE(argument, torch.device) ||
             (position.keyword != nullptr &&
              PyUnicode_CompareWithASCIIString(position.keyword, "device") == 0);
  });
  return found;
}

// Everything that decides whether torch accepts a mix of devices, and the line that asks.
size_t Signature(const Call& call) {
  const bool is_method = call.self() != nullptr && IsTensor(call.self());
  size_t hash =
      absl::HashOf(&call.hook(), is_method ? nullptr : call.self(), CurrentCallerWithGil().spot);
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    hash =
        absl::HashOf(hash, position.index, position.keyword, place.device.type, place.device.index,
                     place.dtype, place.scalar, place.empty, place.opaque, Py_TYPE(tensor));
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

PyObject* RespondAndRemember(const Call& call, const Misplacement& found, const Error* error) {
  const size_t signature = Signature(call);
  const Response response = Respond(call, found, error);
  PyObject* error_type = error != nullptr ? error->type() : PyExc_RuntimeError;
  if (response.copied_only &&
      Remembered().try_emplace(signature, Refusal{found.plan.rule, error_type}).second) {
    Py_INCREF(error_type);
    call.hook().look_first = true;
  }
  return response.result;
}

bool HasType(const Error& error, absl::string_view name) {
  return absl::EndsWith(reinterpret_cast<PyTypeObject*>(error.type())->tp_name, name);
}

bool Explains(const Misplacement& found, const Error& error) {
  if (found.plan.rule != Rule::kMissingDevice && HasType(error, "AcceleratorError")) return false;
  return !found.plan.doubtful || BlamesDevices(error.Text());
}

[[gnu::noinline, gnu::cold]] PyObject* OnFailure(const Call& call) {
  const bool names_device = NamesDevice(call);
  if (!names_device && !HasMisfitTensors(call) && !IsForked()) return nullptr;
  return OnError([&](const Error& error) {
    if (!error.Is(PyExc_Exception) || error.Is(PyExc_Warning) || HasType(error, "OutOfMemoryError"))
      return error.Restore();
    if (IsForkRefusal(error)) return RespondToFork(error);
    if (error.passed_through_python()) return error.Restore();
    const std::optional<Misplacement> found = Inspect(call, names_device ? GpuCount() : 0);
    return found && Explains(*found, error) ? RespondAndRemember(call, *found, &error)
                                            : error.Restore();
  });
}

[[gnu::always_inline]] inline PyObject* RunAndGuard(const Call& call) {
  PyObject* result = call.Run();
  return result != nullptr ? result : OnFailure(call);
}

bool HasMovableParameter(const Call& call) {
  bool found = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    found |= PyObject_TypeCheck(tensor, torch.parameter) && PlaceOf(tensor).device.is_cpu() &&
             torch.api.can_relocate(Unwrap(tensor), 1);
  });
  return found;
}

// Returns nothing if the call needs the full treatment.
std::optional<PyObject*> RepairAgain(const Call& call) {
  const auto known = Remembered().find(Signature(call));
  if (known == Remembered().end() || HasMovableParameter(call)) return std::nullopt;
  Incident incident(known->second.rule, known->second.error_type);
  incident.ObstructIfCapturing();
  if (!incident.repair() || incident.is_first()) return std::nullopt;
  int64_t bytes = 0;
  PyObject* result = RunMoved(call, 0, bytes);
  if (result != nullptr) incident.Repaired("", bytes);
  return result;
}

[[gnu::noinline]] PyObject* RunMisfit(const Call& call) {
  // A failure inside devguard must not run the operator a second time.
  bool ran = false;
  PyObject* result = SlowPath(
      [&]() -> PyObject* {
        std::optional<PyObject*> outcome = RepairAgain(call);
        if (!outcome && call.hook().unrepeatable) {
          const std::optional<Misplacement> found = RunIfInOrder(call, outcome.emplace());
          if (found) outcome = RespondAndRemember(call, *found, nullptr);
          if (!found && *outcome == nullptr) outcome = OnFailure(call);
        }
        ran = outcome.has_value();
        return outcome.value_or(nullptr);
      },
      [] { return static_cast<PyObject*>(nullptr); });
  return ran || PyErr_Occurred() != nullptr ? result : RunAndGuard(call);
}

}  // namespace

[[gnu::hot]] PyObject* GuardOperator(const Call& call) {
  const bool misfit = call.hook().look_first && !call.finished() && HasMisfitTensors(call);
  PyObject* result = misfit ? RunMisfit(call) : RunAndGuard(call);
  if (result != nullptr) Track(call, result);
  return result;
}

}  // namespace devguard
