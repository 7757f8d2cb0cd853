// The hook around every operator: it lets torch run the call, and acts if torch refuses.
#ifndef DEVGUARD_BINDINGS_OPERATORS_H_
#define DEVGUARD_BINDINGS_OPERATORS_H_

#include "bindings/trampolines.h"

namespace devguard {

PyObject* GuardOperator(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_OPERATORS_H_
