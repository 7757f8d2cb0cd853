#include "bindings/repair/operators.h"

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "bindings/guard/device_survey.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/preview.h"
#include "bindings/guard/tensors.h"
#include "bindings/guard/torch_internals.h"
#include "bindings/repair/absent_gpus.h"
#include "bindings/repair/refusal.h"
#include "guard/rules/device_assert.h"

namespace devguard {
namespace {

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
  size_t hash = absl::HashOf(&call.hook(), is_method ? nullptr : call.self(),
                             CurrentCallerWithGil().expression);
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    hash = absl::HashOf(hash, position.index, position.keyword, place.device.type,
                        place.device.index, place.dtype, place.scalar, place.empty,
                        place.storage == nullptr, Py_TYPE(tensor));
  });
  return hash;
}

// What is known of calls with mixed devices, by their signatures.
struct Verdicts {
  static constexpr size_t kLimit = 1 << 16;

  // A refusal costs as much as the copy, so repeats are repaired at once.
  absl::flat_hash_map<size_t, KnownRepair> repaired;
  // A look in advance has found nothing to repair.
  absl::flat_hash_set<size_t> left_to_torch;

  static Verdicts& Get() {
    static auto* const verdicts = new Verdicts;
    if (verdicts->repaired.size() + verdicts->left_to_torch.size() > kLimit) *verdicts = {};
    return *verdicts;
  }
};

PyObject* RespondAndRemember(const Call& call, const RefusedCall& found, const Error* error) {
  const size_t signature = Signature(call);
  const auto [result, repair] = Respond(call, found, error);
  if (repair && Verdicts::Get().repaired.try_emplace(signature, *repair).second) {
    Py_INCREF(repair->error_type);
    call.hook().was_repaired = true;
  }
  return result;
}

bool HasType(const Error& error, absl::string_view name) {
  return absl::EndsWith(reinterpret_cast<PyTypeObject*>(error.type())->tp_name, name);
}

// Older releases of torch raise CUDA's errors as plain RuntimeErrors.
bool ComesFromCuda(const Error& error) {
  return HasType(error, "AcceleratorError") || !FatalErrorIn(error.Text()).empty();
}

bool Explains(const RefusedCall& found, const Error& error) {
  if (found.plan.rule != Rule::kMissingDevice && ComesFromCuda(error)) return false;
  // Where the GPU has no kernel, moving more operands there cures nothing.
  if (found.plan.rule == Rule::kMixedDevices &&
      absl::StrContains(error.Text(), "from the 'CUDA' backend"))
    return false;
  // A custom operator may take CPU arguments on purpose, and have failed for another reason.
  return (!found.plan.doubtful && !found.is_custom) || BlamesDevices(error.Text());
}

[[gnu::noinline, gnu::cold]] PyObject* OnFailure(const Call& call) {
  const bool names_device = NamesDevice(call);
  if (!names_device && !DevicesDiffer(call) && !IsForked()) return nullptr;
  return OnError([&](const Error& error) {
    if (!error.Is(PyExc_Exception) || error.Is(PyExc_Warning) || HasType(error, "OutOfMemoryError"))
      return error.Restore();
    if (IsForkRefusal(error)) return RespondToFork(error);
    if (LeftTheOperator(error)) return error.Restore();
    // What Python is left is torch's way to the kernel. Its frames hold the failed attempt's
    // autograd node, and that would keep parameters from moving.
    error.ClearFrames();
    const std::optional<RefusedCall> found =
        Inspect(call, names_device ? GpuCount() : 0, error.passed_through_python());
    return found && Explains(*found, error) ? RespondAndRemember(call, *found, &error)
                                            : error.Restore();
  });
}

[[gnu::always_inline]] inline PyObject* RunAndGuard(const Call& call) {
  PyObject* result = call.Run();
  return result != nullptr ? result : OnFailure(call);
}

bool MayLeaveTraces(Hook& hook) {
  if (hook.traces == Hook::kNotLookedUp)
    hook.traces = torch.api.is_random(hook.name) ? Hook::kMayLeaveSome : Hook::kLeavesNone;
  return hook.traces == Hook::kMayLeaveSome;
}

// Returns nothing if torch should have the call as it is.
std::optional<PyObject*> RepairInAdvance(const Call& call, Watchers watchers, bool must_look) {
  if (GoesToPython(call)) return std::nullopt;
  const size_t signature = Signature(call);
  const auto& repaired = Verdicts::Get().repaired;
  if (const auto known = repaired.find(signature); known != repaired.end()) {
    if (std::optional<PyObject*> result = RepairAgain(call, KnownRepair(known->second)))
      return result;
  }
  const size_t situation = absl::HashOf(signature, watchers.saved_tensor_hooks, watchers.recorder);
  if (!must_look || Verdicts::Get().left_to_torch.contains(situation)) return std::nullopt;
  if (const std::optional<RefusedCall> found = InspectInAdvance(call))
    return RespondAndRemember(call, *found, nullptr);
  Verdicts::Get().left_to_torch.insert(situation);
  return std::nullopt;
}

[[gnu::noinline]] PyObject* RunMisfit(const Call& call) {
  const Watchers watchers = torch.api.watchers();
  const bool must_look = watchers.any() || MayLeaveTraces(call.hook());
  if (!must_look && !call.hook().was_repaired) return RunAndGuard(call);
  std::optional<PyObject*> outcome;
  SlowPath([&] { return outcome = RepairInAdvance(call, watchers, must_look), nullptr; },
           [] { return nullptr; });
  return outcome || PyErr_Occurred() != nullptr ? outcome.value_or(nullptr) : RunAndGuard(call);
}

}  // namespace

bool GoesToPython(const Call& call) {
  bool found = false;
  PyTypeObject* asked = nullptr;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    if (found || std::exchange(asked, Py_TYPE(tensor)) == Py_TYPE(tensor)) return;
    found = PlaceOf(tensor).opaque || HasTorchFunction(tensor);
  });
  return found;
}

[[gnu::hot]] PyObject* GuardOperator(const Call& call) {
  const bool misfit = !call.finished() && HasMisfitTensors(call);
  PyObject* result = misfit ? RunMisfit(call) : RunAndGuard(call);
  if (result != nullptr) Track(call, result);
  return result;
}

}  // namespace devguard
