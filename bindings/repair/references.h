// Who holds a tensor object, going by its reference count. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_REFERENCES_H_
#define DEVGUARD_BINDINGS_REPAIR_REFERENCES_H_

#include "absl/container/flat_hash_set.h"
#include "bindings/cpython/trampolines.h"

namespace devguard {

// Finds out how this torch counts. Throws.
void CalibrateReferences();

// The references to the tensor, other than torch's own and those that only exist because of this
// call. It may count too many, but never too few.
Py_ssize_t LastingReferences(const Call& call, PyObject* tensor);

// Its CPU operands that nothing else holds.
absl::flat_hash_set<PyObject*> TemporariesOf(const Call& call);

// How many tensors share this CPU tensor's memory, other than itself and those temporaries.
size_t OtherUsers(PyObject* tensor, const absl::flat_hash_set<PyObject*>& temporaries);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_REFERENCES_H_
