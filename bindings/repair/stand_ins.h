// A stand-in is memory that a repair has left on another device than the program meant: on the CPU
// in place of a GPU, or on the current GPU in place of an absent one. A move to where it really is
// would return the tensor itself, where the program expects a copy. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_STAND_INS_H_
#define DEVGUARD_BINDINGS_REPAIR_STAND_INS_H_

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/observers.h"
#include "guard/history/aliasing.h"

namespace devguard {

// Both throw. What is computed from a stand-in is one too, and so is its gradient.
void MarkAsStandIn(const Place& place, StandIn certainty);
void MarkAsStandIn(const Place& place, Device absent);

bool IsStandIn(const Place& place);
void ClearStandIn(const Place& place);

// The program has made an absent GPU the current one, so that "cuda" means it, or a real one again.
void SelectAbsentGpu(int index);
void SelectRealGpu();

// Whether this call of .to() or its kin names the device that `source` really is on. The device of
// a fellow stand-in, as in `x.to(y.device)`, is not that.
bool AsksForRealDevice(const Call& call, PyObject* source);

// Follows the results of stand-ins for an absent GPU.
extern const Observer kStandIns;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_STAND_INS_H_
