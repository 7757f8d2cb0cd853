// Estimates, without a timeline, how much time each stall of the host loses.
//
// Time blocked is not time lost, because the GPU may be busy throughout. A stall loses its own
// round trip and copy. If it also waited for kernels, the host has given up its lead, and the GPU
// idles until the next call reaches it. That idle time is lost too, up to the length of the wait.
#ifndef DEVGUARD_GUARD_TRANSFERS_LOST_TIME_H_
#define DEVGUARD_GUARD_TRANSFERS_LOST_TIME_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "guard/base/clock.h"

namespace devguard {

// Threads may race on these times. That only loses a sample, so it takes no locked instruction.
inline void AddTime(std::atomic<int64_t>& total, int64_t nanoseconds) {
  total.store(total.load(std::memory_order_relaxed) + nanoseconds, std::memory_order_relaxed);
}

struct HostStall {
  int64_t begin_ns = 0;
  int64_t end_ns = 0;
  int64_t copy_ns = 0;  // How long its bytes take on the bus.
};

// At typical rates of PCIe 4, in bytes per nanosecond.
inline int64_t CopyTime(int64_t bytes, bool pinned) { return pinned ? bytes / 24 : bytes / 8; }

class LostTime {
 public:
  static constexpr int64_t kRoundTripNs = 25'000;

  // Whether some of an earlier wait for kernels may still be charged.
  bool has_lead() const { return Get(lead_ns_) > 0; }

  // `lost` must outlive this. `operators` is the step counter's reading.
  void OnStall(const HostStall& stall, uint32_t operators, std::atomic<int64_t>& lost) {
    const int64_t blocked = stall.end_ns - stall.begin_ns;
    const int64_t own = std::min(blocked, kRoundTripNs + stall.copy_ns);
    AddTime(lost, own);
    if (blocked - own > kSmallestLeadNs) {
      Set(lost_, &lost);
      Set(lead_ns_, blocked - own);
      Set(operators_, operators);
      Set(idle_since_ns_, stall.end_ns);
    } else if (Get(lead_ns_) > 0) [[unlikely]] {
      // A few small operators and reads in between, as for an accuracy, do not refill the GPU.
      if (operators - Get(operators_) > kFewOperators) {
        Set(lead_ns_, 0);
      } else if (Get(idle_since_ns_) == 0) {
        Set(idle_since_ns_, stall.end_ns);
      }
    }
  }

  // The GPU has been given work.
  void OnGpuCall() {
    if (Get(idle_since_ns_) != 0) [[unlikely]]
      EndIdling(QuickClock::NowNs());
  }

  [[gnu::noinline]] void EndIdling(int64_t now_ns) {
    const int64_t since_ns = idle_since_ns_.exchange(0, std::memory_order_relaxed);
    std::atomic<int64_t>* lost = Get(lost_);
    if (since_ns == 0 || lost == nullptr) return;
    const int64_t lead_ns = Get(lead_ns_);
    const int64_t idle_ns = std::min(std::max<int64_t>(now_ns - since_ns, 0), lead_ns);
    AddTime(*lost, idle_ns);
    Set(lead_ns_, lead_ns - idle_ns);
  }

 private:
  static constexpr int64_t kSmallestLeadNs = 25'000;
  static constexpr uint32_t kFewOperators = 8;

  template <typename T>
  static T Get(const std::atomic<T>& word) {
    return word.load(std::memory_order_relaxed);
  }
  template <typename T>
  static void Set(std::atomic<T>& word, std::type_identity_t<T> value) {
    word.store(value, std::memory_order_relaxed);
  }

  // Of the latest stall that waited for kernels.
  std::atomic<int64_t> idle_since_ns_ = 0;  // Zero while the GPU has work.
  std::atomic<int64_t> lead_ns_ = 0;        // How much of that wait has not been charged yet.
  std::atomic<std::atomic<int64_t>*> lost_ = nullptr;
  std::atomic<uint32_t> operators_ = 0;
};

inline constinit LostTime lost_time;

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_LOST_TIME_H_
