#ifndef DEVGUARD_GUARD_BASE_CLOCK_H_
#define DEVGUARD_GUARD_BASE_CLOCK_H_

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

  // Reading and converting are apart, for a caller that has time for the second only later. The
  // lowest bit tells ticks from nanoseconds.
  static uint64_t Read() {
#ifdef __x86_64__
    if (reads_counter_.load(std::memory_order_acquire)) [[likely]]
      return __builtin_ia32_rdtsc() | 1;
#endif
    return static_cast<uint64_t>(devguard::NowNs()) & ~uint64_t{1};
  }

  static int64_t ToNs(uint64_t reading) {
    const auto value = static_cast<int64_t>(reading);
    if ((reading & 1) == 0) [[unlikely]]
      return value;
    return static_cast<int64_t>(static_cast<double>(value) *
                                ns_per_tick_.load(std::memory_order_relaxed)) +
           offset_ns_.load(std::memory_order_relaxed);
  }

  static int64_t NowNs() { return ToNs(Read()); }

 private:
  static inline std::atomic<bool> reads_counter_ = false;
  static inline std::atomic<double> ns_per_tick_ = 0;
  static inline std::atomic<int64_t> offset_ns_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_CLOCK_H_
