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

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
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
  Buffer gpu;
};

// One use of a tensor's data.
struct Access {
  void* storage = nullptr;
  Extent extent = Extent::All();
  bool writes = false;
  std::optional<Fence> stream;  // Absent if the host itself touches the data.
};

// A copy that an access has not waited for.
struct RacingCopy {
  ExpressionId expression = kNowhere;
  Device device;
  bool on_result = false;    // Otherwise the access is to its source.
  bool is_doubtful = false;  // A wait for it may have gone unseen.
};

// The copies that nothing has waited for. A copy stays until the host has waited for it, however
// long ago it finished, so that a race is found on every run. Thread-safe. Only Add() drops
// references to storages, so the rest may run in a callback from CUDA.
class StreamOrder {
 public:
  enum Pending : uint8_t {
    kAnyCopy = 1,
    kUpload = 2,  // These two have a host buffer.
    kDownload = 4,
    kOnGpu = 8,  // Some thread's current stream has not waited for it.
  };

  // Returns false if an older copy of one of these storages had to be forgotten.
  bool Add(const AsyncCopy& copy, const Fence& stream, absl::FunctionRef<bool(void*)> is_dead);
  void Order(const Fence& from, const Fence& to);
  // Returns whether the sync has made a buffer safe that the host is likely to touch.
  bool Await(TransferEvent::Awaits what, const Fence& fence);
  void Clear() { Await(TransferEvent::kDevice, {}); }
  // The program may have waited for the copies so far in a way that was not seen.
  void Doubt();
  void Forget(void* storage);
  void SetCurrentStream(const void* thread, const Fence& stream);

  // Reading a copy's source is no race.
  std::optional<RacingCopy> Conflict(const Access& access) const;

  // A set of Pending.
  unsigned pending() const { return pending_.load(std::memory_order_relaxed); }
  bool any() const { return pending() != 0; }

 private:
  static constexpr size_t kMaxUsesOfStorage = 4096;
  static constexpr size_t kFirstSweep = 64;

  // Counts the marks and waits of one stream. Copies with none between them share an epoch.
  using Epoch = int64_t;

  // One stream's copies, until the host has waited for them all.
  struct Queue {
    // Waiting for the fence waits for the copies up to this epoch.
    Epoch Behind(const Fence& fence) const;

    Fence stream;
    Epoch now = 1;
    Epoch awaited = 0;
    Epoch doubted = 0;
    Epoch latest = 0;  // Of any copy, and then of each kind.
    Epoch latest_upload = 0;
    Epoch latest_download = 0;
    Epoch latest_needed = 0;                                  // See Await().
    absl::InlinedVector<std::pair<Fence, Epoch>, 2> streams;  // Those that wait for it.
    absl::flat_hash_map<uintptr_t, Epoch> events;
  };

  // One copy's use of one storage.
  struct Use {
    bool is_over() const { return epoch <= queue->awaited; }

    std::shared_ptr<const Queue> queue;
    Epoch epoch = 0;
    Extent extent;
    RacingCopy copy;
  };

  struct Watched {
    std::shared_ptr<void> storage;
    absl::InlinedVector<Use, 1> uses;
  };

  bool AddUse(const AsyncCopy::Buffer& buffer, Use use);
  void Summarize();

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Queue>> queues_;
  absl::flat_hash_map<void*, Watched> storages_;
  size_t sweep_at_ = kFirstSweep;
  absl::flat_hash_map<const void*, Fence> side_streams_;  // By the thread that they are current on.
  std::atomic<unsigned> pending_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_STREAM_ORDER_H_
