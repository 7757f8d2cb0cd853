// Runs a hooked call under the dispatcher's fallback, to look at its operator or to repair it.
#ifndef DEVGUARD_BINDINGS_GUARD_PREVIEW_H_
#define DEVGUARD_BINDINGS_GUARD_PREVIEW_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "bindings/cpython/trampolines.h"
#include "guard/repair/refused_call.h"

namespace devguard {

// Shows the call's operators to `look`, where no watcher and no ledger sees them. It must stop the
// call before any operator that has an effect.
void Preview(const Call& call, absl::FunctionRef<Planner::Verdict(OperatorCall&)> look);

// Indexing and constructors take views and convert arguments on their way to the real operator.
bool IsPreparation(const OperatorCall& op);

// For a call that has failed: finds its misplaced operand.
// With `below_autograd`, it has failed where nothing is saved for a backward pass.
std::optional<RefusedCall> Inspect(const Call& call, int gpu_count, bool below_autograd = false);

// For one that has not run yet: finds it only if torch is sure to refuse.
std::optional<RefusedCall> InspectInAdvance(const Call& call);

struct RepairOptions {
  int gpu_count = 0;  // See PlanCall().
  bool copy_results = false;
};

// Runs the call with its operands moved, and adds what was copied to `bytes`.
PyObject* RunMoved(const Call& call, RepairOptions options, int64_t& bytes);

PyObject* RunWith(const Call& call, Planner& planner);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_PREVIEW_H_
