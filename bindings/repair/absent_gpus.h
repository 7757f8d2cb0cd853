// What the response to a refused call has to know about GPUs that this process cannot use.
// Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_ABSENT_GPUS_H_
#define DEVGUARD_BINDINGS_REPAIR_ABSENT_GPUS_H_

#include "bindings/guard/containment.h"
#include "guard/policy/policy.h"

namespace devguard {

// Whether another GPU may stand in for an absent one.
Obstacle RemappingObstacle();

// A process that was forked after CUDA had started can use no GPU.
void WatchForks();
bool IsForked();
bool IsForkRefusal(const Error& error);
PyObject* RespondToFork(const Error& error);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_ABSENT_GPUS_H_
