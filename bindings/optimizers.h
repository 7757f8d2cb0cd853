// The foreach and fused optimizers sort their tensors by device before they run any operator.
#ifndef DEVGUARD_BINDINGS_OPTIMIZERS_H_
#define DEVGUARD_BINDINGS_OPTIMIZERS_H_

#include "bindings/trampolines.h"

namespace devguard {

// torch._C._group_tensors_by_device_and_dtype([parameters, gradients, state, ...], ...)
PyObject* GuardGrouping(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_OPTIMIZERS_H_
