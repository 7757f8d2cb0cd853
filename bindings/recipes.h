// Follows how CPU tensors come about, and counts the wasteful ways of moving them. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_RECIPES_H_
#define DEVGUARD_BINDINGS_RECIPES_H_

#include "bindings/trampolines.h"
#include "guard/core/origins.h"

namespace devguard {

// For a new CPU tensor that `call` has made from other CPU tensors, or from none.
Recipe RecipeOf(const Call& call, PyObject* result, SpotId spot);

// Whether this thread's latest copy was made there, and can be neither in flight nor worth pinning.
bool WasSmallBlockingCopy(SpotId spot);

// After a copy from one tensor to another, on any devices.
void NoteCopy(PyObject* source, PyObject* target, const Caller& caller);

// Tensor.copy_() and Tensor.__getitem__().
PyObject* GuardCopyInPlace(const Call& call);
PyObject* GuardIndexing(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_RECIPES_H_
