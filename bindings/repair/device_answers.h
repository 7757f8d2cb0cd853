// Without a GPU, the program's own code is told that a stand-in is on cuda:0, so that it takes the
// branches that it would take there. If a tensor's device is unknown, the question is refused.
// Libraries choose their kernels by the answer, and get the truth. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_DEVICE_ANSWERS_H_
#define DEVGUARD_BINDINGS_REPAIR_DEVICE_ANSWERS_H_

#include "absl/strings/string_view.h"
#include "bindings/cpython/python_error.h"

namespace devguard {

void HookDeviceQuestions();  // Once. Throws.

// Whether the program is to be told that this is on the GPU. Throws Python's error for a refusal.
bool SeemsOnGpu(PyObject* tensor_or_device);

// Throws a DeviceError, for a line that does `what` with such a tensor.
[[noreturn]] void RefuseUnknownDevice(absl::string_view what);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_DEVICE_ANSWERS_H_
