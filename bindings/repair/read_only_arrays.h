// On the CPU, .numpy() shares memory with its tensor. A copy from the GPU cannot, so writes to it
// have to fail, and to say why. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_READ_ONLY_ARRAYS_H_
#define DEVGUARD_BINDINGS_REPAIR_READ_ONLY_ARRAYS_H_

#include "bindings/guard/containment.h"

namespace devguard {

// `array` comes straight from Tensor.numpy(). The first call hooks numpy's ways of writing.
void MakeReadOnly(py::handle array);

inline bool IsPlainArray(PyObject* object) {
  return absl::string_view(Py_TYPE(object)->tp_name) == "numpy.ndarray";
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_READ_ONLY_ARRAYS_H_
