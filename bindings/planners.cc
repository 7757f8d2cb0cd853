#include "bindings/planners.h"

#include <algorithm>

#include "bindings/tensors.h"

namespace devguard {
namespace {

template <typename Decide>
PyObject* RunPlanned(const Call& call, const Decide& decide) {
  class Adapter final : public Planner {
   public:
    explicit Adapter(const Decide& decide) : decide_(decide) {}
    Verdict Plan(const OperatorCall& op) noexcept override {
      try {
        const absl::Span<Operand> operands(op.operands, op.count);
        return decide_(op, operands, PlanPlacement(op.name, operands));
      } catch (const std::bad_alloc&) {
        return kAbort;
      }
    }

   private:
    const Decide& decide_;
  } adapter(decide);
  Planner* outer = torch.api.intercept(&adapter);
  PyObject* result = call.Run();
  torch.api.intercept(outer);
  return result;
}

Misplacement Keep(absl::string_view op, absl::Span<const Operand> operands, const Plan& plan) {
  return {std::string(op.substr(op.rfind(':') + 1)), {operands.begin(), operands.end()}, plan};
}

// Indexing and constructors take views and convert arguments on their way to the real operator.
bool IsPreparation(const OperatorCall& op, absl::Span<const Operand> operands) {
  const auto any = [&](auto test) { return std::any_of(operands.begin(), operands.end(), test); };
  return !any([](const Operand& operand) { return operand.written; }) &&
         (op.is_view || absl::string_view(op.name) == "aten::empty" || absl::string_view(op.name) == "aten::scalar_tensor");
}

}  // namespace

std::optional<Misplacement> Inspect(const Call& call) {
  std::optional<Misplacement> found;
  Py_XDECREF(RunPlanned(call, [&](const OperatorCall& op, absl::Span<Operand> operands, const Plan& plan) {
    if (plan.found()) found = Keep(op.name, operands, plan);
    return !plan.found() && IsPreparation(op, operands) ? Planner::kRun : Planner::kAbort;
  }));
  PyErr_Clear();
  return found;
}

std::optional<Misplacement> RunIfInOrder(const Call& call, PyObject*& result) {
  std::optional<Misplacement> found;
  result = RunPlanned(call, [&](const OperatorCall& op, absl::Span<Operand> operands, const Plan& plan) {
    if (!plan.found() || plan.doubtful) return Planner::kRun;
    found = Keep(op.name, operands, plan);
    return Planner::kAbort;
  });
  if (found) PyErr_Clear();
  return found;
}

PyObject* RunMoved(const Call& call, int64_t& bytes) {
  return RunPlanned(call, [&](const OperatorCall& /*op*/, absl::Span<Operand> operands, const Plan& plan) {
    if (!plan.found() || plan.obstacle != Obstacle::kNone) return Planner::kRun;
    for (const Operand& operand : operands) {
      if (operand.moves()) bytes += operand.tensor.bytes * (operand.written ? 2 : 1);
    }
    return Planner::kMove;
  });
}

}  // namespace devguard
