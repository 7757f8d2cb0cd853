// Follows how the data of CPU tensors comes about. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_HOST_LINEAGE_H_
#define DEVGUARD_BINDINGS_GUARD_HOST_LINEAGE_H_

#include "bindings/guard/known_operands.h"

namespace devguard {

// For a new CPU tensor that `call` has made from other CPU tensors, or from none.
Lineage LineageOf(const Call& call, const KnownOperands& operands, PyObject* result,
                  const Place& place, ExpressionId expression);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_HOST_LINEAGE_H_
