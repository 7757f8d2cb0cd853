// .cpu() copies a GPU tensor, but returns a CPU tensor itself. Where a repair leaves data on the
// CPU that the fixed program would have on a GPU, the program's snapshots of it would therefore
// change along with it. This keeps them apart. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_HOST_COPIES_H_
#define DEVGUARD_BINDINGS_REPAIR_HOST_COPIES_H_

#include "bindings/cpython/trampolines.h"
namespace devguard {

// From now on, .cpu() and .to("cpu") of this CPU tensor's memory return a copy.
void MarkAsStandIn(PyObject* tensor);

// Whether it is too late for that: the program has called .cpu() on this parameter's memory, which
// is still shared, and the parameter is being trained.
bool HasSharedHostCopy(PyObject* parameter);

// Tensor.to(). It takes the short way through Enter() until something stands in.
inline Hook* to_hook = nullptr;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_HOST_COPIES_H_
