// Without a GPU, the program's own code is told that a stand-in is on cuda:0, so that it takes the
// branches that it would take there. Libraries choose their kernels by the answer, and get the
// truth. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_DEVICE_ANSWERS_H_
#define DEVGUARD_BINDINGS_REPAIR_DEVICE_ANSWERS_H_

#include <Python.h>

namespace devguard {

void HookDeviceQuestions();  // Once. Throws.

// Whether it is a stand-in, and the program's own code is asking.
bool SeemsOnGpu(PyObject* object);

// The .device of all stand-ins, or null if none has been asked for it yet.
PyObject* LentDevice();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_DEVICE_ANSWERS_H_
