// Copies from or to pinned memory that nothing has waited for. A copy stays here until the host
// has waited for it, however long ago it finished, so that a race is found on every run.
#ifndef DEVGUARD_GUARD_CORE_IN_FLIGHT_H_
#define DEVGUARD_GUARD_CORE_IN_FLIGHT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "guard/core/events.h"
#include "guard/core/sites.h"
#include "guard/core/tensor_facts.h"

namespace devguard {

struct AsyncCopy {
  SpotId spot = kNowhere;
  Device device;
  bool download = false;
  bool reused = false;  // Its source has been uploaded before, as a staging buffer is.
  // A weak reference to the host storage, so that no later one can be taken for it.
  std::shared_ptr<void> storage;
  Extent extent;
};

// Thread-safe. Whatever overflows a limit is forgotten, which can only hide a race.
class InFlight {
 public:
  void Add(AsyncCopy copy, Fence stream);
  void Order(Fence from, Fence to, bool replaces);
  // Returns whether the sync has made a buffer safe that the host is likely to touch.
  bool Await(const TransferEvent& sync);
  void Clear();
  void Forget(void* storage);

  // The copy that this access races with. Reading the source of an upload is no race.
  std::optional<AsyncCopy> Conflict(void* storage, Extent extent, bool writes) const;

  bool any() const { return state_.load(std::memory_order_relaxed) != kNothing; }
  bool any_download() const { return state_.load(std::memory_order_relaxed) == kDownloads; }

 private:
  static constexpr size_t kMaxCopies = 64;
  static constexpr size_t kMaxFences = 16;
  enum State : uint8_t { kNothing, kUploads, kDownloads };
  struct Entry {
    AsyncCopy copy;
    absl::InlinedVector<Fence, 4> fences;  // Waiting for any of these waits for the copy.
  };

  void Summarize();

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<State> state_ = kNothing;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_IN_FLIGHT_H_
