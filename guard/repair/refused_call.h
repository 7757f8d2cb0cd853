// An operator call whose operands are out of place, and the planner for callers that cannot be
// run a second time.
#ifndef DEVGUARD_GUARD_REPAIR_REFUSED_CALL_H_
#define DEVGUARD_GUARD_REPAIR_REFUSED_CALL_H_

#include <optional>
#include <string>
#include <vector>

#include "guard/abi/torch_api.h"
#include "guard/repair/call_fault.h"
#include "guard/repair/placement.h"

namespace devguard {

// Plans the call, and tells it where its results go. A `gpu_count` of 0 takes ordinals on trust.
Plan PlanCall(OperatorCall& call, int gpu_count);

// Makes a planned call ready to run with kMove. Returns what it will copy, in both directions.
int64_t PrepareMove(OperatorCall& call, const Plan& plan);

// Outlives the call that it describes.
struct RefusedCall {
  RefusedCall(const OperatorCall& call, const Plan& plan);

  const Operand& stray() const { return operands[plan.stray]; }
  // Set if the stray is no tensor, or has no data.
  std::optional<CallFault> fault() const;
  std::string Outcome() const;
  bool writes_host_memory() const;

  std::string op;  // Without its namespace.
  std::vector<Operand> operands;
  Plan plan;
  Obstacle retry_obstacle;  // Takes the place of the plan's, once torch has refused the call.
  bool is_custom = false;   // Not one of ATen's operators.
  bool runs_at_target = false;
  int64_t bytes = 0;
};

// Repairs each operator that torch refuses on the spot. One object serves one thread.
class InDispatcherPlanner : public Planner {
 public:
  Verdict Plan(OperatorCall& call) noexcept final;
  bool RepairAfter(const char* error) noexcept final;

 protected:
  ~InDispatcherPlanner() = default;

  virtual bool ShouldRepair(const RefusedCall& found) noexcept = 0;

 private:
  OperatorCall* call_ = nullptr;  // The one that is being tried.
  std::optional<RefusedCall> trying_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPAIR_REFUSED_CALL_H_
