// A tensor that a repair leaves on the CPU may share memory that it would not share on a GPU: with
// a snapshot, with the table that a parameter was made from, or with a data set. That does no harm
// until something is written, so this refuses the write. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_GUARDED_WRITES_H_
#define DEVGUARD_BINDINGS_REPAIR_GUARDED_WRITES_H_

#include <vector>

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/observers.h"
#include "guard/history/aliasing.h"
#include "guard/repair/refused_call.h"

namespace devguard {

// The CPU tensors that the refused call writes to.
std::vector<PyObject*> TargetsOf(const Call& call, const RefusedCall& found);

// Why a repair must not write to them: one is a view of a larger tensor, or it shares memory that
// it would not share on a GPU. Both throw.
Obstacle ViewObstacle(const Call& call, const RefusedCall& found);
Obstacle SharingObstacle(const Call& call, const RefusedCall& found);

// Whether the program keeps a host copy of its gradient that is no copy. Autograd's writes to that
// could not be refused. Throws.
bool HasSnapshotOfGradient(const Call& call, PyObject* tensor);

// For the repeat of a repair that writes: whether one of its tensors may have such a reason.
bool MayHaveTargetObstacle(const Call& call);

// After a repair at `expression`, for each tensor that it has left on the CPU.
void LeaveOnHost(const Place& place, StandIn certainty, ExpressionId expression);

// From now on, refuses each write to this memory for as long as it is shared.
void GuardWrites(const Place& place, Obstacle obstacle, bool for_good, ExpressionId expression);

// Sees all writes from the first repair on. It also passes them on to the copies that autograd has
// saved.
extern const Observer kGuardedWrites;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_GUARDED_WRITES_H_
