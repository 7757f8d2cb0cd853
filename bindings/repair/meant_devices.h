// On a machine without a GPU, follows where each tensor would be on one that has a GPU. A tensor
// that no hook has seen being made could be on either side, so it counts as unknown, and so does
// what is computed from it. Everything here needs the GIL, and throws.
#ifndef DEVGUARD_BINDINGS_REPAIR_MEANT_DEVICES_H_
#define DEVGUARD_BINDINGS_REPAIR_MEANT_DEVICES_H_

#include <optional>

#include "bindings/cpython/trampolines.h"
#include "guard/abi/tensor_facts.h"
#include "guard/history/aliasing.h"

namespace devguard {

// Where a factory puts a tensor if it is given no device.
inline Meant default_device = Meant::kCpu;

// Call it before the first stand-in. All tensors that exist by then are the CPU's.
void StartFollowingDevices();
bool DevicesAreFollowed();

// Also for a sparse tensor or one of torch.func, whose data is in another tensor.
Place MemoryOf(PyObject* tensor);

Meant MeantDevice(PyObject* tensor);
std::optional<Meant> NotedDevice(const Place& memory);
void NoteDevice(const Place& memory, Meant meant, StandIn certainty = StandIn::kLikely);

// The .device of all tensors that are not known to be the CPU's. It says "cpu" to whatever it is
// passed to, and is recognised there by its identity.
PyObject* LentDevice(Meant meant);
std::optional<Meant> MeaningOfDevice(PyObject* object);  // Empty unless it is a lent one.

// The tensor that .to() or its kin moves, or null.
PyObject* MovedTensor(const Call& call);

// The device that a call names, provided that it needs no repair.
std::optional<Meant> NamedDevice(const Call& call);

void FollowResults(const Call& call, PyObject* result);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_MEANT_DEVICES_H_
