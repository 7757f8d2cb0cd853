// CUDA's rules for what waits for what. CUPTI and the simulator both only say which calls were
// made, and this decides what follows from them.
#ifndef DEVGUARD_GUARD_TRANSFERS_STREAM_ORDER_H_
#define DEVGUARD_GUARD_TRANSFERS_STREAM_ORDER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "guard/abi/events.h"
#include "guard/abi/tensor_facts.h"
#include "guard/base/sites.h"

namespace devguard {

// What a copy call does to the host before it returns.
struct HostWait {
  bool stalls = false;  // It blocks while the GPU is behind, so it counts as a sync.
  bool drains = false;  // All earlier work on its stream has finished by then.
};

HostWait WaitOf(const TransferEvent& copy);

struct AsyncCopy {
  struct Buffer {
    std::shared_ptr<void> storage;  // A weak reference, so that no later storage is taken for it.
    Extent extent;
  };

  ExpressionId expression = kNowhere;
  Device device;
  bool download = false;
  bool reused = false;  // Its source has been uploaded before, as a staging buffer is.
  Buffer host;          // Empty for pageable memory, which CUDA has finished reading.
  Buffer gpu;           // Empty once another stream has waited for the copy.
};

// One use of a tensor's data.
struct Access {
  void* storage = nullptr;
  Extent extent = Extent::All();
  bool writes = false;
  std::optional<Fence> stream;  // Absent if the host itself touches the data.
};

// The copies that nothing has waited for. A copy stays until the host has waited for it, however
// long ago it finished, so that a race is found on every run. Whatever overflows a limit is
// forgotten, which can only hide a race. Thread-safe.
class StreamOrder {
 public:
  // The first two are host buffers, and the others GPU buffers.
  enum Pending : uint8_t { kUpload = 1, kDownload = 2, kOnDefaultStream = 4, kOnSideStream = 8 };

  void Add(AsyncCopy copy, const Fence& stream);
  void Order(const Fence& from, const Fence& to);
  // Returns whether the sync has made a buffer safe that the host is likely to touch.
  bool Await(TransferEvent::Awaits what, const Fence& fence);
  void Clear() { Await(TransferEvent::kDevice, {}); }
  void Forget(void* storage);

  // The copy that this access races with. Reading a copy's source is no race.
  std::optional<AsyncCopy> Conflict(const Access& access) const;

  // Which kinds of buffer are in use: a set of Pending.
  unsigned pending() const { return pending_.load(std::memory_order_relaxed); }
  bool any() const { return pending() != 0; }

 private:
  static constexpr size_t kMaxCopies = 64;
  static constexpr size_t kMaxFences = 16;
  struct Entry {
    bool Precedes(const Fence& fence) const;

    AsyncCopy copy;
    absl::InlinedVector<Fence, 4> fences;  // Waiting for any of these waits for the copy.
  };

  void Summarize();

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<unsigned> pending_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_STREAM_ORDER_H_
