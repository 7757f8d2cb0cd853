// On the CPU, .numpy() shares memory with its tensor. A copy from the GPU cannot, so writes to it
// have to fail, and to say why. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_READ_ONLY_ARRAYS_H_
#define DEVGUARD_BINDINGS_REPAIR_READ_ONLY_ARRAYS_H_

#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "guard/policy/findings.h"

namespace devguard {

// The first copy that is not writable hooks numpy's ways of writing. torch's are for the caller to
// watch, with kGuardedWrites. Throws.
py::object CopyToArray(py::handle tensor, bool writable);

// Where the read-only copy was made whose memory this tensor uses, as after torch.from_numpy().
ExpressionId WhereCopied(PyObject* tensor);

Explanation ExplainWriteToCopy(const Stack& stack, ExpressionId copied);

// For the ways of writing that have no hook, such as np.fill_diagonal(). Empty for another error.
std::string NoteOnUncaughtWrite(const UncaughtError& uncaught);

inline bool IsPlainArray(PyObject* object) {
  return absl::string_view(Py_TYPE(object)->tp_name) == "numpy.ndarray";
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_READ_ONLY_ARRAYS_H_
