// What the driver has made for the program: pinned and managed memory, streams and captures.
// Asking CUDA on each call would be slow, so this remembers what the earlier callbacks have shown.
#ifndef DEVGUARD_CUPTI_HOOKS_DRIVER_OBJECTS_H_
#define DEVGUARD_CUPTI_HOOKS_DRIVER_OBJECTS_H_

#include <atomic>
#include <cstdint>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "guard/abi/events.h"
#include "guard/abi/locks.h"

namespace devguard {

// Thread-safe. Holds its lock across no other call.
class DriverObjects {
 public:
  static DriverObjects& Get() {
    static auto* const objects = new DriverObjects;
    return *objects;
  }

  // Forgets everything. `complete` says that the driver has made nothing yet.
  void Reset(bool complete);
  // From now on, memory may have been pinned unseen.
  void MarkIncomplete();

  void AddMemory(uintptr_t address, size_t bytes, Memory memory);
  void RemoveMemory(uintptr_t address);
  // For an address that the caller calls the host's. The driver treats managed memory there as
  // pageable, but it must not be read, so it is still reported as managed.
  Memory HostMemoryAt(uintptr_t address) const {
    return address == latest_pinned_.load(std::memory_order_relaxed) ? Memory::kPinned
                                                                     : FindHostMemory(address);
  }
  // For an address of either kind. Slower.
  Memory MemoryAt(uintptr_t address) const;

  void AddStream(uintptr_t handle, bool non_blocking, uintptr_t device);
  // A stream of which nothing can be learnt is taken to be blocking, which can only hide a race. A
  // null stream may mean the default stream or the per-thread default stream. They differ only in
  // that the second can be captured, so each thread gets a handle of its own for both.
  Fence StreamFence(uintptr_t handle, uintptr_t current_device) {
    constexpr uintptr_t kPerThreadStream = 2;
    if (handle > kPerThreadStream) return FindStream(handle, current_device);
    return {Fence::kBlockingStream, reinterpret_cast<uintptr_t>(__builtin_thread_pointer()),
            current_device};
  }

  // A capture spreads to the events that are recorded in it and to the streams that wait for those.
  void BeginCapture(uintptr_t stream);
  void EndCapture(uintptr_t stream);
  // Returns whether `from` is being captured.
  bool SpreadCapture(const Fence& from, const Fence& to);
  bool IsAnyCaptured() const { return capturing_.load(std::memory_order_relaxed); }
  // The stream that has begun the capture to which this one belongs, or 0.
  uintptr_t CaptureOf(uintptr_t stream) const { return IsAnyCaptured() ? FindCapture(stream) : 0; }
  bool IsCaptured(uintptr_t stream) const { return CaptureOf(stream) != 0; }

  // An external event is one that a graph records or waits for each time it is replayed.
  void AddExternalEvent(uintptr_t event);
  bool IsExternalEvent(uintptr_t event) const;

 private:
  struct Range {
    uintptr_t end;
    Memory memory;
  };

  static constexpr uintptr_t kNoAddress = UINTPTR_MAX;

  Memory FindHostMemory(uintptr_t address) const;
  Fence FindStream(uintptr_t handle, uintptr_t current_device);
  uintptr_t FindCapture(uintptr_t stream) const;

  mutable Mutex mutex_;
  bool complete_ = true;
  std::map<uintptr_t, Range> ranges_;  // By their first address.
  absl::flat_hash_map<uintptr_t, Fence> streams_;
  absl::flat_hash_map<uintptr_t, uintptr_t> captures_;  // To the stream that began the capture.
  absl::flat_hash_set<uintptr_t> external_events_;
  std::atomic<bool> capturing_ = false;
  std::atomic<bool> has_external_events_ = false;
  // Spares .item() the lock and the search, since it downloads to the same address each time.
  mutable std::atomic<uintptr_t> latest_pinned_ = kNoAddress;
};

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_DRIVER_OBJECTS_H_
