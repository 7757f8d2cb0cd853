// Devices that this process does not have, where the request does not reach the dispatcher.
// Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_MISSING_DEVICE_H_
#define DEVGUARD_BINDINGS_MISSING_DEVICE_H_

#include "bindings/python_layer.h"
#include "bindings/trampolines.h"
#include "guard/core/policy.h"

namespace devguard {

// Whether another GPU may stand in for an absent one.
Obstacle RemappingObstacle();

// torch.cuda.set_device() and `with torch.cuda.device()`.
PyObject* GuardSetDevice(const Call& call);

// For torch.load. `refuse` raises torch's own error; `restore` takes a device name.
PyObject* RespondToCheckpoint(py::handle location, py::handle refuse, py::handle restore,
                              int64_t bytes);

void WatchForks();
bool IsForked();
bool IsForkRefusal(const Error& error);
PyObject* RespondToFork(const Error& error);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MISSING_DEVICE_H_
