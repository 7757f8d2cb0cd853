// Decides whether an access has waited for the earlier ones. CUPTI, the import slots and the
// simulator only say which calls were made. An access counts until something has waited for it,
// however long ago it finished, so that a race is found on every run.
#ifndef DEVGUARD_GUARD_ORDERING_STREAM_ORDER_H_
#define DEVGUARD_GUARD_ORDERING_STREAM_ORDER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "guard/abi/events.h"
#include "guard/base/spin_lock.h"
#include "guard/ordering/clocks.h"
#include "guard/ordering/gpu_memory.h"
#include "guard/ordering/uses.h"

namespace devguard {

struct AsyncCopy {
  struct Buffer {
    std::shared_ptr<void> storage;  // A weak reference, so that no later storage is taken for it.
    Region region;                  // From the start of the storage.
  };

  Work work;
  bool download = false;
  bool reused = false;  // Its source has been uploaded before, as a staging buffer is.
  Buffer host;          // Empty for pageable memory, which CUDA has finished reading.
  Buffer gpu;           // Only needed while the GPU's memory is not being watched.
};

// An earlier use that an access has not waited for.
struct Conflict {
  Use use;
  Fence stream;
  bool is_doubtful = false;  // A wait for it may have gone unseen.
};

// Thread-safe. Only AddCopy() drops references to storages, so the rest may run in a callback from
// CUDA.
class StreamOrder {
 public:
  // Why the order of work matters at the moment. While it does not, nothing is recorded.
  enum Pending : uint8_t {
    kAnyCopy = 1,
    kUpload = 2,  // These two have a host buffer.
    kDownload = 4,
    kGpuMemory = 8,  // It is being watched.
  };
  unsigned pending() const { return pending_.load(std::memory_order_relaxed); }
  bool any() const { return pending() != 0; }
  bool is_watching() const { return (pending() & kGpuMemory) != 0; }

  void Order(const Fence& from, const Fence& to);
  // Returns whether the sync has made a buffer safe that the host is likely to touch.
  bool Await(TransferEvent::Awaits what, const Fence& fence);
  void Clear() { Await(TransferEvent::kDevice, {}); }
  void Doubt();
  bool IsDoubted(Epoch epoch) const;

  // Non-blocking copies, by storage.

  void AddCopy(const AsyncCopy& copy, const Fence& stream, absl::FunctionRef<bool(void*)> is_dead);
  // Without a stream, the host itself makes the access.
  std::optional<Conflict> FindCopy(void* storage, const Region& region, bool writes,
                                   std::optional<Fence> stream = std::nullopt);
  void ForgetCopies(void* storage);

  // GPU memory, by address.

  // Takes over the GPU's side of the copies in flight. `locate` gives the place of a storage, or an
  // empty range if it has none on a GPU.
  void StartWatching(absl::FunctionRef<AddressRange(void*)> locate);
  void StopWatching();
  // `inherits` is false if the allocator orders a reuse in ways that are not seen.
  void Allocate(AddressRange range, const Caller& caller, const Fence& stream, bool inherits);
  // The allocator waits for this stream before it hands the block out again.
  void Release(int64_t address, const Fence& stream);
  void Forget(AddressRange storage, const Use& use);
  // These two record the access, unless they return a conflict.
  std::optional<Conflict> Touch(AddressRange storage, const Use& use, const Fence& stream);
  // For a kernel's argument, which may be a pointer. It counts as a read of something from there
  // on, or as a write if the block holds nothing yet. Completes `use`, and sets `storage`.
  std::optional<Conflict> TouchAt(int64_t address, Use& use, const Fence& stream,
                                  AddressRange& storage);

 private:
  static constexpr size_t kFirstSweep = 64;

  // The latest ticks at which a stream was given copies of each kind.
  struct Copies {
    uint64_t any = 0;
    uint64_t upload = 0;
    uint64_t download = 0;
    uint64_t needed = 0;  // See Await().
  };
  struct Watched {
    std::shared_ptr<void> storage;
    Uses uses;
  };

  std::optional<Conflict> Describe(const Use* use) const;
  std::optional<Conflict> Touch(GpuMemory::Block& block, const Use& use, const Fence& stream);
  void Summarize();

  mutable SpinLock mutex_;
  Clocks clocks_;
  absl::flat_hash_map<StreamId, Copies> copies_;
  absl::flat_hash_map<void*, Watched> storages_;
  size_t sweep_at_ = kFirstSweep;
  GpuMemory memory_;
  std::atomic<unsigned> pending_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_STREAM_ORDER_H_
