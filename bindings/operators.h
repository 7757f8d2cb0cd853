// The hook around every operator. It acts if torch refuses the call, or is sure to.
#ifndef DEVGUARD_BINDINGS_OPERATORS_H_
#define DEVGUARD_BINDINGS_OPERATORS_H_

#include "bindings/trampolines.h"

namespace devguard {

// Whether its tensors are on several devices, or on a GPU while it may want one on the host.
bool HasMisfitTensors(const Call& call);

PyObject* GuardOperator(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_OPERATORS_H_
