#ifndef DEVGUARD_GUARD_CORE_CLOCK_H_
#define DEVGUARD_GUARD_CORE_CLOCK_H_

#include <chrono>
#include <cstdint>

namespace devguard {

inline int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_CLOCK_H_
