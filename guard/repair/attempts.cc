#include "guard/repair/attempts.h"

#include <array>
#include <atomic>

#include "absl/algorithm/container.h"
#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "guard/base/uncounted.h"

namespace devguard {
namespace {

absl::Span<const Operand> Operands(const OperatorCall& call) { return {call.operands, call.count}; }

bool AnyOperand(const OperatorCall& call, bool (*holds)(const Operand&)) {
  return absl::c_any_of(Operands(call), holds);
}

// A kernel checks its generator and its device before it draws, writes or saves anything.
bool IsAboutTensors(const Plan& plan) { return plan.rule != Rule::kMissingDevice && !plan.result; }

// Private operators may take a seed or other state from the CPU. Attention's forward passes do not.
bool WantsOneDevice(absl::string_view random_operator) {
  return !absl::StartsWith(random_operator, "_") ||
         (absl::StrContains(random_operator, "attention") &&
          !absl::StrContains(random_operator, "backward"));
}

bool IsWatched(const OperatorCall& call, const Plan& plan) {
  const bool may_save =
      IsAboutTensors(plan) ||
      (plan.result && AnyOperand(call, [](const Operand& o) { return o.tensor.needs_gradient; }));
  return call.watchers.recorder || (call.watchers.saved_tensor_hooks && may_save);
}

// Correct code rehearses a legal mix, such as a CPU scalar, only the first time. A collision in
// this table costs one more rehearsal.
std::array<std::atomic<size_t>, 1024> accepted_mixes;

size_t HashOfMix(const OperatorCall& call) {
  size_t hash = absl::HashOf(static_cast<const void*>(call.name));
  for (const Operand& operand : Operands(call)) {
    const Place& place = operand.tensor.place;
    hash = absl::HashOf(hash, static_cast<const void*>(operand.argument), place.device.type,
                        place.device.index, place.dtype, place.scalar, place.empty,
                        place.storage == nullptr);
  }
  return hash;
}

bool RefusesRehearsal(OperatorCall& call, const Plan& plan) {
  const size_t mix = HashOfMix(call);
  std::atomic<size_t>& accepted = accepted_mixes[mix % accepted_mixes.size()];
  if (accepted == mix) return false;
  const Uncounted uncounted;
  ErrorText error{};
  if (call.RefusesRehearsal(&error)) return !plan.doubtful || BlamesDevices(error.text);
  accepted = mix;
  return false;
}

}  // namespace

Approach ChooseApproach(const OperatorCall& call, const Plan& plan) {
  absl::string_view name = call.name;
  // Only its author knows which arguments a custom operator takes from the CPU, and what it does.
  const bool builtin = absl::ConsumePrefix(&name, "aten::");
  if (plan.obstacle == Obstacle::kOpaque) return Approach::kRunOnce;
  if (IsAboutTensors(plan) && WritesBeforeRefusing(name))
    return plan.doubtful || !builtin ? Approach::kRunOnce : Approach::kTrustPlan;
  if (IsAboutTensors(plan) && call.random) {
    const bool certain = !plan.doubtful && !call.operands[plan.stray].tensor.place.empty;
    return certain && builtin && WantsOneDevice(name) ? Approach::kTrustPlan : Approach::kRunOnce;
  }
  if (!IsWatched(call, plan)) return Approach::kTry;
  // A rehearsal copies what is written, and a call that is probably legal should not pay for that.
  const bool costly = plan.doubtful && AnyOperand(call, [](const Operand& o) { return o.written; });
  return builtin && !costly && !call.random ? Approach::kRehearse : Approach::kRunOnce;
}

bool RefusedInAdvance(OperatorCall& call, const Plan& plan) {
  const Approach approach = ChooseApproach(call, plan);
  return approach == Approach::kTrustPlan ||
         (approach == Approach::kRehearse && RefusesRehearsal(call, plan));
}

Obstacle RetryObstacle(const OperatorCall& call, const Plan& plan) {
  if (plan.obstacle != Obstacle::kNone || ChooseApproach(call, plan) == Approach::kTry)
    return plan.obstacle;
  if (IsWatched(call, plan)) return Obstacle::kWatched;
  return call.random ? Obstacle::kRandomDrawn : Obstacle::kUnrepeatable;
}

}  // namespace devguard
