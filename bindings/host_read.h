// Hooks for where GPU tensors meet numpy. These calls fail before they reach the dispatcher.
#ifndef DEVGUARD_BINDINGS_HOST_READ_H_
#define DEVGUARD_BINDINGS_HOST_READ_H_

#include "bindings/trampolines.h"

namespace devguard {

// Tensor.numpy(), in which np.asarray() and the libraries that use it end up too.
PyObject* GuardNumpy(const Call& call);

// np.from_dlpack().
PyObject* GuardDlpack(const Call& call);

// The arithmetic operators, whose second operand may be a numpy array.
PyObject* GuardArithmetic(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_HOST_READ_H_
