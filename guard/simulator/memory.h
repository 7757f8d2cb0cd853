// Simulated device memory. Each device storage owns a CPU storage, its twin, that holds the data.
// Kernels run on CPU tensors over the twins, so no tensor ever changes its device.
#ifndef DEVGUARD_GUARD_SIMULATOR_MEMORY_H_
#define DEVGUARD_GUARD_SIMULATOR_MEMORY_H_

#include <ATen/core/Tensor.h>

namespace devguard::simulator {

class Lease;

c10::Allocator* DeviceAllocator();
c10::Allocator* PinnedAllocator();
bool IsPinned(const void* data);

c10::Storage Twin(const c10::Storage& device_storage);

// See pools.h.
Lease* LeaseOf(const c10::Storage& device_storage);  // Null for borrowed memory.
uintptr_t AddressOf(c10::StorageImpl& device_storage);
void RecordStream(const c10::DataPtr& data, const c10::Stream& stream);

// A device storage for a twin that a kernel has made.
c10::Storage Mirror(const c10::Storage& twin, c10::Device device, bool is_counted);

// Catches up with a kernel that has reallocated the twin.
void Refresh(const c10::Storage& device_storage, const c10::Storage& twin);

void Resize(c10::StorageImpl& device_storage, size_t bytes);

// A tensor over `storage`, on its device, with the shape and dtype of `model`.
at::Tensor Alias(const at::Tensor& model, c10::Storage storage);

// CPU tensors are returned as they are.
at::Tensor OnHost(const at::Tensor& tensor);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_MEMORY_H_
