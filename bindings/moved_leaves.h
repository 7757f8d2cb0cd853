// moved-leaf: .to() has made a non-leaf of a tensor that was meant to get gradients. The move
// alone is legal, so a finding needs a later symptom. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_MOVED_LEAVES_H_
#define DEVGUARD_BINDINGS_MOVED_LEAVES_H_

#include "bindings/python_layer.h"
#include "bindings/trampolines.h"
#include "guard/core/sites.h"

namespace devguard {

// After a differentiable move of a leaf. Throws.
void WatchMovedLeaf(PyObject* source, PyObject* copy, SpotId spot);

inline bool leaves_have_moved = false;

// Before run_backward(), if they have. Throws an Interruption in strict mode.
void CheckMovedLeaves(const Call& backward);

// Adds the hint to an optimizer's refusal of `tensor`, if that is a moved leaf.
void ExplainRefusedLeaf(py::handle tensor, py::handle error);

// Tensor.retain_grad(), which shows that the program knows what it has.
PyObject* GuardRetainGrad(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MOVED_LEAVES_H_
