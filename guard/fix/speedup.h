// Whether an edit measurably speeds a program up.
#ifndef DEVGUARD_GUARD_FIX_SPEEDUP_H_
#define DEVGUARD_GUARD_FIX_SPEEDUP_H_

#include <cstddef>
#include <vector>

namespace devguard {

inline constexpr size_t kMinTimedPairs = 3;
inline constexpr size_t kMaxTimedPairs = 5;

// The time before an edit over the time after it.
struct Speedup {
  double median = 1;
  double lowest = 1;
  double highest = 1;
  bool wins = false;
  bool is_settled = false;  // More runs are unlikely to change `wins`, or are not worth their time.
};

// The runs at one position were made close together, so they share the machine's drift.
Speedup CompareTimes(const std::vector<double>& before, const std::vector<double>& after);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_FIX_SPEEDUP_H_
