#include "guard/repair/refused_call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/repair/attempts.h"

namespace devguard {
namespace {

bool PlaceForRunning(const char* op, absl::Span<Operand> operands, const Plan& plan) {
  return plan.rule == Rule::kMixedDevices && RunAtTarget(op, operands);
}

int64_t BytesMoved(absl::Span<const Operand> operands) {
  int64_t bytes = 0;
  for (const Operand& operand : operands) {
    if (operand.moves()) bytes += operand.tensor.bytes * (operand.written ? 2 : 1);
  }
  return bytes;
}

}  // namespace

Plan PlanCall(OperatorCall& call, int gpu_count) {
  const absl::Span<Operand> operands(call.operands, call.count);
  Plan plan = PlanPlacement(call.name, operands, gpu_count, call.training);
  if (call.watchers.tracer && plan.obstacle == Obstacle::kNone &&
      MovesHiddenWrite(call.name, operands))
    plan.obstacle = Obstacle::kTracedWrite;
  call.move_results = plan.result.has_value();
  call.result_device = plan.result.value_or(Device{});
  return plan;
}

int64_t PrepareMove(OperatorCall& call, const Plan& plan) {
  const absl::Span<Operand> operands(call.operands, call.count);
  PlaceForRunning(call.name, operands, plan);
  return BytesMoved(operands);
}

RefusedCall::RefusedCall(const OperatorCall& call, const Plan& plan)
    : op(call.name),
      operands(call.operands, call.operands + call.count),
      plan(plan),
      retry_obstacle(RetryObstacle(call, plan)) {
  is_custom = !op.starts_with("aten::");
  op.erase(0, op.rfind(':') + 1);
  // Work on a copy: hints read `operands` for where each tensor belongs, which may not be where
  // this call runs.
  std::vector<Operand> running = operands;
  runs_at_target = PlaceForRunning(call.name, absl::MakeSpan(running), plan);
  bytes = BytesMoved(running);
}

bool RefusedCall::writes_host_memory() const {
  return std::any_of(operands.begin(), operands.end(), [](const Operand& operand) {
    return operand.written && operand.device().is_cpu();
  });
}

std::optional<CallFault> RefusedCall::fault() const {
  const Device found = stray().device();
  if (plan.result) return CallFault{CallFault::kGenerator, found, *plan.result};
  if (plan.rule != Rule::kMissingDevice) return std::nullopt;
  return CallFault{found.is_cuda() ? CallFault::kOrdinal : CallFault::kMetaWeights, found,
                   stray().destination};
}

std::string RefusedCall::Outcome() const {
  const std::string device = DeviceName(stray().destination);
  if (plan.result)
    return absl::StrCat("Drawn on ", device, " and moved to ", DeviceName(*plan.result), ".");
  if (plan.rule == Rule::kMissingDevice) return "Used the current GPU instead.";
  if (runs_at_target && stray().written)
    return absl::StrCat("Computed in place on ", DeviceName(stray().device()), ".");
  return stray().written ? absl::StrCat("Computed on ", device, " and copied back.")
                         : absl::StrCat("Migrated to ", device, ".");
}

Planner::Verdict InDispatcherPlanner::Plan(OperatorCall& call) noexcept {
  const auto differs = [&](const Operand& operand) {
    return operand.device() != call.operands->device();
  };
  if (std::none_of(call.operands, call.operands + call.count, differs)) return kRun;
  const devguard::Plan plan = PlanCall(call, 0);
  if (!plan.found()) return kRun;
  call_ = &call;
  trying_.emplace(call, plan);
  if (!RefusedInAdvance(call, plan)) return kTry;
  const bool repair = ShouldRepair(*trying_);
  trying_.reset();
  if (repair) PrepareMove(call, plan);
  return repair ? kMove : kRun;
}

bool InDispatcherPlanner::RepairAfter(const char* error) noexcept {
  if (!trying_ || (trying_->plan.doubtful && !BlamesDevices(error))) return false;
  trying_->plan.obstacle = trying_->retry_obstacle;
  if (!ShouldRepair(*trying_)) return false;
  PrepareMove(*call_, trying_->plan);
  return true;
}

}  // namespace devguard
