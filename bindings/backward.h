// Gradients on the wrong device. A refused backward pass has already accumulated some gradients
// and cannot be repeated, so each of these is put right before autograd sees it.
#ifndef DEVGUARD_BINDINGS_BACKWARD_H_
#define DEVGUARD_BINDINGS_BACKWARD_H_

#include "bindings/trampolines.h"

namespace devguard {

// The engine's run_backward(). It also lends the caller's line and scope to autograd's threads.
PyObject* GuardBackward(const Call& call);

// The setter of Tensor.grad.
PyObject* GuardGradAssignment(const Call& call);

// Checks what each custom autograd.Function returns from its backward. Needs the GIL.
void WatchCustomFunctions();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_BACKWARD_H_
