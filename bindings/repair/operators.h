// The hook around every operator. It acts if torch refuses the call, or is sure to.
#ifndef DEVGUARD_BINDINGS_REPAIR_OPERATORS_H_
#define DEVGUARD_BINDINGS_REPAIR_OPERATORS_H_

#include "bindings/cpython/trampolines.h"

namespace devguard {

PyObject* GuardOperator(const Call& call);

// A tensor subclass or a function mode gets the call first, and may well accept the mix. If it
// passes the call on, that comes through this hook again.
bool GoesToPython(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_OPERATORS_H_
