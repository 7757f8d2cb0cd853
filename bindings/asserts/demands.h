// Reads from a call's arguments which values its kernel will assert on. Needs the GIL, and runs no
// Python.
#ifndef DEVGUARD_BINDINGS_ASSERTS_DEMANDS_H_
#define DEVGUARD_BINDINGS_ASSERTS_DEMANDS_H_

#include "absl/container/inlined_vector.h"
#include "bindings/cpython/trampolines.h"
#include "guard/asserts/checked_calls.h"

namespace devguard {

struct DemandedValues {
  PyObject* values;
  Demand demand;
};
using Demands = absl::InlinedVector<DemandedValues, 2>;

// Empty unless a kernel is sure to run on a GPU: torch may refuse the call for its shapes or types,
// or have nothing to compute.
Demands DemandsOf(const Call& call, const CheckedCall& row);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_DEMANDS_H_
