// The hook around every operator. It acts if torch refuses the call, or is sure to.
#ifndef DEVGUARD_BINDINGS_REPAIR_OPERATORS_H_
#define DEVGUARD_BINDINGS_REPAIR_OPERATORS_H_

#include "bindings/cpython/trampolines.h"

namespace devguard {

PyObject* GuardOperator(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_OPERATORS_H_
