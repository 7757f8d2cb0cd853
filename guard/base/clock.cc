#include "guard/base/clock.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace devguard {

#ifdef __x86_64__
namespace {

constexpr int64_t kShortestCalibrationNs = 20'000'000;

struct ClockReading {
  int64_t ns = NowNs();
  int64_t ticks = static_cast<int64_t>(__builtin_ia32_rdtsc());
};

const ClockReading kAtLoad;

bool CounterKeepsItsRate() {
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid(0x80000007, &unused, &unused, &unused, &features) != 0 &&
         (features & 1U << 8) != 0;
}

}  // namespace

void QuickClock::Calibrate(bool exact) {
  const ClockReading now;
  if (exact || now.ns - kAtLoad.ns < kShortestCalibrationNs || !CounterKeepsItsRate()) {
    reads_counter_ = false;
  } else if (!reads_counter_) {
    const double scale =
        static_cast<double>(now.ns - kAtLoad.ns) / static_cast<double>(now.ticks - kAtLoad.ticks);
    offset_ns_ = now.ns - static_cast<int64_t>(static_cast<double>(now.ticks) * scale);
    ns_per_tick_ = scale;
    reads_counter_ = true;
  }
}
#else
void QuickClock::Calibrate(bool /*exact*/) {}
#endif

}  // namespace devguard
