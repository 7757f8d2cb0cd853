#include "guard/core/misplacement.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "guard/core/words.h"

namespace devguard {

Plan PlanCall(OperatorCall& call, int gpu_count) {
  const Plan plan = PlanPlacement(call.name, {call.operands, call.count}, gpu_count);
  call.move_results = plan.result.has_value();
  call.result_device = plan.result.value_or(Device{});
  return plan;
}

int64_t BytesMoved(const OperatorCall& call) {
  int64_t bytes = 0;
  for (const Operand& operand : absl::MakeSpan(call.operands, call.count)) {
    if (operand.moves()) bytes += operand.tensor.bytes * (operand.written ? 2 : 1);
  }
  return bytes;
}

Misplacement::Misplacement(const OperatorCall& call, const Plan& plan)
    : op(call.name),
      operands(call.operands, call.operands + call.count),
      plan(plan),
      bytes(BytesMoved(call)) {
  op.erase(0, op.rfind(':') + 1);
}

std::optional<CallFault> Misplacement::fault() const {
  const Device found = stray().device();
  if (plan.result) return CallFault{CallFault::kGenerator, found, *plan.result};
  if (plan.rule != Rule::kMissingDevice) return std::nullopt;
  return CallFault{found.is_cuda() ? CallFault::kOrdinal : CallFault::kMetaWeights, found,
                   stray().destination};
}

std::string Misplacement::Outcome() const {
  const std::string device = DeviceName(stray().destination);
  if (plan.result)
    return absl::StrCat("Drawn on ", device, " and moved to ", DeviceName(*plan.result), ".");
  if (plan.rule == Rule::kMissingDevice) return "Used the current GPU instead.";
  return stray().written ? absl::StrCat("Computed on ", device, " and copied back.")
                         : absl::StrCat("Migrated to ", device, ".");
}

Planner::Verdict OnTheSpotPlanner::Plan(OperatorCall& call) noexcept {
  const auto differs = [&](const Operand& operand) {
    return operand.device() != call.operands->device();
  };
  if (std::none_of(call.operands, call.operands + call.count, differs)) return kRun;
  const devguard::Plan plan = PlanCall(call, 0);
  if (!plan.found()) return kRun;
  trying_.emplace(call, plan);
  if (!WritesBeforeRefusing(trying_->op)) return kTry;
  return !plan.doubtful && ShouldRepair(*trying_) ? kMove : kRun;
}

bool OnTheSpotPlanner::RepairAfter(const char* error) noexcept {
  return trying_ && (!trying_->plan.doubtful || BlamesDevices(error)) && ShouldRepair(*trying_);
}

}  // namespace devguard
