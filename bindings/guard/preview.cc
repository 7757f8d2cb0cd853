#include "bindings/guard/preview.h"

#include <algorithm>

#include "bindings/guard/containment.h"
#include "bindings/guard/tensors.h"
#include "guard/base/uncounted.h"
#include "guard/process/runtime.h"
#include "guard/repair/attempts.h"

namespace devguard {
namespace {

class FunctionPlanner final : public Planner {
 public:
  explicit FunctionPlanner(absl::FunctionRef<Verdict(OperatorCall&)> plan) : plan_(plan) {}

  Verdict Plan(OperatorCall& op) noexcept override {
    try {
      return plan_(op);
    } catch (const std::exception& failure) {
      Runtime::Get().Fail(Part::kGuard, failure.what());
      return kAbort;
    }
  }

 private:
  absl::FunctionRef<Verdict(OperatorCall&)> plan_;
};

template <typename Work>
void Invoke(void* work) {
  (*static_cast<Work*>(work))();
}

template <typename Keep>
std::optional<RefusedCall> FindRefusedCall(const Call& call, int gpu_count, const Keep& keep) {
  std::optional<RefusedCall> found;
  Preview(call, [&](OperatorCall& op) {
    const Plan plan = PlanCall(op, gpu_count);
    if (plan.found() && keep(op, plan)) found.emplace(op, plan);
    return !plan.found() && IsPreparation(op) ? Planner::kRun : Planner::kAbort;
  });
  return found;
}

}  // namespace

void Preview(const Call& call, absl::FunctionRef<Planner::Verdict(OperatorCall&)> look) {
  FunctionPlanner planner(look);
  const Uncounted uncounted;
  auto run = [&] { Py_XDECREF(RunWith(call, planner)); };
  torch.api.run_unwatched(Invoke<decltype(run)>, &run);
  // An argument's __index__ can run Python, and a signal handler with it.
  if (PyErr_Occurred() == nullptr) return;
  const Error error = Error::Take();
  if (IsInterruption(error)) throw Interruption(error);
}

bool IsPreparation(const OperatorCall& op) {
  const absl::string_view name = op.name;
  return std::none_of(op.operands, op.operands + op.count,
                      [](const Operand& operand) { return operand.written; }) &&
         (op.is_view || name == "aten::empty" || name == "aten::scalar_tensor");
}

std::optional<RefusedCall> Inspect(const Call& call, int gpu_count, bool below_autograd) {
  std::optional<RefusedCall> found =
      FindRefusedCall(call, gpu_count, [&](OperatorCall& op, const Plan& /*plan*/) {
        if (below_autograd) op.watchers.saved_tensor_hooks = false;
        return true;
      });
  if (found) found->plan.obstacle = found->retry_obstacle;
  return found;
}

std::optional<RefusedCall> InspectInAdvance(const Call& call) {
  return FindRefusedCall(call, 0, RefusedInAdvance);
}

PyObject* RunMoved(const Call& call, RepairOptions options, int64_t& bytes) {
  const auto move = [&](OperatorCall& op) {
    const Plan plan = PlanCall(op, options.gpu_count);
    if (!plan.found() || plan.obstacle != Obstacle::kNone) return Planner::kRun;
    op.copy_results = options.copy_results;
    bytes += PrepareMove(op, plan);
    return Planner::kMove;
  };
  FunctionPlanner planner(move);
  return RunWith(call, planner);
}

PyObject* RunWith(const Call& call, Planner& planner) {
  PyObject* result = nullptr;
  auto run = [&] { result = call.Run(); };
  torch.api.run_intercepted(&planner, Invoke<decltype(run)>, &run);
  return result;
}

}  // namespace devguard
