#include "guard/simulator/memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "guard/abi/locks.h"
#include "guard/simulator/accounts.h"
#include "guard/simulator/captures.h"
#include "guard/simulator/ordinals.h"
#include "guard/simulator/pools.h"

namespace devguard::simulator {
namespace {

struct Block {
  c10::DeviceIndex gpu;
  size_t charged;
  Lease lease;
};

void ReleaseBlock(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  Refund(block->gpu, block->charged);
}

// The bytes have been charged.
c10::DataPtr Hold(const c10::Storage& twin, c10::Device device, size_t charged) {
  try {
    return {twin.mutable_data(), new Block{device.index(), charged, {device, twin}}, &ReleaseBlock,
            device};
  } catch (...) {
    Refund(device.index(), charged);
    throw;
  }
}

// The deleter cannot tell, because devguard replaces it while a storage is being resized.
Block* BlockOf(c10::StorageImpl& device_storage) {
  const c10::DataPtr& data = device_storage._mutable_data_ptr_no_checks();
  const bool is_own = device_storage.allocator() == DeviceAllocator() && device_storage.resizable();
  return is_own ? static_cast<Block*>(data.get_context()) : data.cast_context<Block>(&ReleaseBlock);
}

c10::DataPtr Own(const c10::Storage& twin, c10::Device device, bool is_counted = true) {
  const size_t charged = is_counted ? twin.nbytes() : 0;
  Charge(device.index(), charged);
  return Hold(twin, device, charged);
}

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
};

struct DeviceMemory final : HostBackedAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    CheckRoom(Resolve(c10::kCUDA).index(), bytes);
    return Own({c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                c10::GetCPUAllocator(), /*resizable=*/true},
               Resolve(c10::kCUDA));
  }
};

class PinnedMemory final : public HostBackedAllocator {
 public:
  static PinnedMemory& Get() {
    static auto* const instance = new PinnedMemory;
    return *instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    CheckNewMemory();
    void* data = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex_);
    blocks_[reinterpret_cast<uintptr_t>(data)] = bytes;
    return {data, data, &Free, c10::kCPU};
  }

  bool Contains(const void* data) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const std::lock_guard lock(mutex_);
    auto block = blocks_.upper_bound(address);
    if (block == blocks_.begin()) return false;
    --block;
    return address < block->first + block->second;
  }

 private:
  static void Free(void* data) {
    const std::lock_guard lock(Get().mutex_);
    Get().blocks_.erase(reinterpret_cast<uintptr_t>(data));
    c10::free_cpu(data);
  }

  Mutex mutex_;
  std::map<uintptr_t, size_t> blocks_;
};

}  // namespace

c10::Allocator* DeviceAllocator() {
  static auto* const allocator = new DeviceMemory;
  return allocator;
}

c10::Allocator* PinnedAllocator() { return &PinnedMemory::Get(); }

bool IsPinned(const void* data) { return PinnedMemory::Get().Contains(data); }

c10::Storage Twin(const c10::Storage& device_storage) {
  if (const Lease* lease = LeaseOf(device_storage)) return lease->twin();
  // Borrowed memory, as from DLPack or a slice of a storage.
  return {c10::Storage::use_byte_size_t(), device_storage.nbytes(),
          c10::DataPtr(device_storage.mutable_data(), c10::kCPU)};
}

Lease* LeaseOf(const c10::Storage& device_storage) {
  Block* block = BlockOf(*device_storage.unsafeGetStorageImpl());
  return block != nullptr ? &block->lease : nullptr;
}

uintptr_t AddressOf(c10::StorageImpl& device_storage) {
  const Block* block = BlockOf(device_storage);
  return block != nullptr ? block->lease.address() : 0;
}

void RecordStream(const c10::DataPtr& data, const c10::Stream& stream) {
  if (auto* block = data.cast_context<Block>(&ReleaseBlock)) block->lease.Record(stream);
}

c10::Storage Mirror(const c10::Storage& twin, c10::Device device, bool is_counted) {
  const size_t bytes = twin.nbytes();
  return {c10::Storage::use_byte_size_t(), bytes, Own(twin, device, is_counted), DeviceAllocator(),
          /*resizable=*/true};
}

void Refresh(const c10::Storage& device_storage, const c10::Storage& twin) {
  if (device_storage.data() == twin.data() && device_storage.nbytes() == twin.nbytes()) return;
  // The old memory is gone, so the storage has to follow even if that overdraws the account.
  Overdraw(device_storage.device().index(), twin.nbytes());
  device_storage.set_data_ptr_noswap(Hold(twin, device_storage.device(), twin.nbytes()));
  device_storage.set_nbytes(twin.nbytes());
}

void Resize(c10::StorageImpl& device_storage, size_t bytes) {
  const c10::Storage twin(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                          c10::GetCPUAllocator(), /*resizable=*/true);
  std::copy_n(static_cast<const char*>(device_storage.data()),
              std::min(bytes, device_storage.nbytes()), static_cast<char*>(twin.mutable_data()));
  device_storage.set_data_ptr_noswap(Own(twin, device_storage.device()));
  device_storage.set_nbytes(bytes);
}

at::Tensor Alias(const at::Tensor& model, c10::Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU
                                                     : c10::DispatchKey::CUDA);
  // Forward-mode AD's zero tangents have no data, and torch takes this key only at construction.
  if (model._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  at::Tensor alias(c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, model.dtype()));
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  impl._set_conj(model.is_conj());
  impl._set_neg(model.is_neg());
  return alias;
}

at::Tensor OnHost(const at::Tensor& tensor) {
  return tensor.is_cuda() ? Alias(tensor, Twin(tensor.storage())) : tensor;
}

}  // namespace devguard::simulator
