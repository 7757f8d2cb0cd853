#include "bindings/planners.h"

#include <algorithm>

#include "bindings/tensors.h"

namespace devguard {
namespace {

template <typename Decide>
PyObject* RunPlanned(const Call& call, int gpu_count, const Decide& decide) {
  class Adapter final : public Planner {
   public:
    Adapter(int gpu_count, const Decide& decide) : gpu_count_(gpu_count), decide_(decide) {}
    Verdict Plan(OperatorCall& op) noexcept override {
      return decide_(op, PlanCall(op, gpu_count_));
    }

   private:
    int gpu_count_;
    const Decide& decide_;
  } adapter(gpu_count, decide);
  return RunWith(call, adapter);
}

// Indexing and constructors take views and convert arguments on their way to the real operator.
bool IsPreparation(const OperatorCall& op) {
  const absl::string_view name = op.name;
  return std::none_of(op.operands, op.operands + op.count,
                      [](const Operand& operand) { return operand.written; }) &&
         (op.is_view || name == "aten::empty" || name == "aten::scalar_tensor");
}

}  // namespace

std::optional<Misplacement> Inspect(const Call& call, int gpu_count) {
  std::optional<Misplacement> found;
  Py_XDECREF(RunPlanned(call, gpu_count, [&](const OperatorCall& op, const Plan& plan) {
    if (plan.found()) found.emplace(op, plan);
    return !plan.found() && IsPreparation(op) ? Planner::kRun : Planner::kAbort;
  }));
  PyErr_Clear();
  return found;
}

std::optional<Misplacement> RunIfInOrder(const Call& call, PyObject*& result) {
  std::optional<Misplacement> found;
  result = RunPlanned(call, 0, [&](const OperatorCall& op, const Plan& plan) {
    if (!plan.found() || plan.doubtful || plan.obstacle == Obstacle::kOpaque) return Planner::kRun;
    found.emplace(op, plan);
    return Planner::kAbort;
  });
  if (found) PyErr_Clear();
  return found;
}

PyObject* RunMoved(const Call& call, int gpu_count, int64_t& bytes) {
  return RunPlanned(call, gpu_count, [&](const OperatorCall& op, const Plan& plan) {
    if (!plan.found() || plan.obstacle != Obstacle::kNone) return Planner::kRun;
    bytes += BytesMoved(op);
    return Planner::kMove;
  });
}

PyObject* RunWith(const Call& call, Planner& planner) {
  Planner* outer = torch.api.intercept(&planner);
  PyObject* result = call.Run();
  torch.api.intercept(outer);
  return result;
}

}  // namespace devguard
