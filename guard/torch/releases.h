// Tells when a storage lets go of its memory, and can keep that memory from the allocator.
//
// The memory's deleter is not replaced for good, because record_stream() ignores memory that has
// another one. The storage gets a subclass's virtual functions instead.
#ifndef DEVGUARD_GUARD_TORCH_RELEASES_H_
#define DEVGUARD_GUARD_TORCH_RELEASES_H_

#include <ATen/core/Tensor.h>

#include "guard/abi/accesses.h"

namespace devguard {

// False if it only borrows it, as from DLPack or numpy, so that its end says nothing.
bool OwnsMemory(const c10::StorageImpl& storage);

// It is only told while someone has a weak reference. There is one listener for all storages.
void WatchRelease(c10::StorageImpl& storage, ReleaseListener listener);

// If work(data) gives the watched storage other memory, the listener gets the old.
void RunResize(c10::StorageImpl& storage, void (*work)(void* data), void* data);

// Moves the tensor's storage, with its values, into memory of its size. `memory` becomes the old.
void MoveInto(const at::Tensor& tensor, c10::DataPtr& memory);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_RELEASES_H_
