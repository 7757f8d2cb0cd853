// Matches the ledger's latest copy with the tensors that it was made for. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_TENSOR_COPIES_H_
#define DEVGUARD_BINDINGS_GUARD_TENSOR_COPIES_H_

#include "bindings/cpython/frames.h"

namespace devguard {

// After a copy from one tensor to another, on any devices. Tells the observers, and may throw.
void NoteCopy(PyObject* source, PyObject* target, const Caller& caller);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_TENSOR_COPIES_H_
