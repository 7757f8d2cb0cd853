// Follows how the data of CPU tensors comes about. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_HOST_LINEAGE_H_
#define DEVGUARD_BINDINGS_GUARD_HOST_LINEAGE_H_

#include "bindings/cpython/trampolines.h"
#include "guard/history/lineage.h"

namespace devguard {

// For a new CPU tensor that `call` has made from other CPU tensors, or from none.
Lineage LineageOf(const Call& call, PyObject* result, ExpressionId expression);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_HOST_LINEAGE_H_
