#ifndef DEVGUARD_GUARD_CORE_CLOCK_H_
#define DEVGUARD_GUARD_CORE_CLOCK_H_

#include <atomic>
#include <chrono>
#include <cstdint>

namespace devguard {

inline int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The same clock, read from the processor's counter. Inside a virtual machine the kernel's costs
// several times as much, and a copy with its sync reads it four times. The two drift apart slowly,
// so this one only serves for lengths of time.
class QuickClock {
 public:
  // Until the first call, and if `exact`, readings are NowNs()'s.
  static void Calibrate(bool exact);

  static int64_t NowNs() {
#ifdef __x86_64__
    if (const double scale = ns_per_tick_.load(std::memory_order_relaxed); scale > 0) [[likely]] {
      return static_cast<int64_t>(
                 static_cast<double>(static_cast<int64_t>(__builtin_ia32_rdtsc())) * scale) +
             offset_ns_.load(std::memory_order_relaxed);
    }
#endif
    return devguard::NowNs();
  }

 private:
  static inline std::atomic<double> ns_per_tick_ = 0;
  static inline std::atomic<int64_t> offset_ns_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_CLOCK_H_
