// The numpy arrays that CPU tensors were made from, as by torch.from_numpy(). Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_SOURCE_ARRAYS_H_
#define DEVGUARD_BINDINGS_REPAIR_SOURCE_ARRAYS_H_

#include "bindings/cpython/trampolines.h"

namespace devguard {

// Whether the tensor looks like a batch of a data set: it is made from a slice of a larger array,
// or from an array that a repair has already written to through another tensor. Throws.
bool IsBatchOfArray(PyObject* tensor);

// Whether a write to the tensor shows in an array or buffer that the program may still read. Memory
// that processes share does not count, since they would share it on a GPU too. Throws.
bool IsOnProgramsArray(PyObject* tensor);

// After an in-place repair. Throws.
void NoteWriteToArray(PyObject* tensor);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_SOURCE_ARRAYS_H_
