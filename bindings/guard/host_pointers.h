// mixed-devices for a kernel that is given the address of a CPU tensor, which would end the CUDA
// context. The memory is mapped into the GPU for the time of that kernel instead. That is harmless
// if the kernel never uses the address, so nothing has to be guessed.
#ifndef DEVGUARD_BINDINGS_GUARD_HOST_POINTERS_H_
#define DEVGUARD_BINDINGS_GUARD_HOST_POINTERS_H_

#include <Python.h>

#include "cupti_hooks/driver_calls.h"

namespace devguard {

// The program is taking the address of this CPU tensor. Needs the GIL.
void NoteHostPointer(PyObject* tensor);

// Around a launch, without the GIL.
void MapHostArguments(const KernelLaunch& launch);
void UnmapHostArguments();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_HOST_POINTERS_H_
