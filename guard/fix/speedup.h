// Which edits measurably speed a program up.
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
  bool gains = false;  // In the mean and the median, though perhaps by chance.
  bool wins = false;
  bool is_settled = false;  // More runs are unlikely to change `wins`, or are not worth their time.
};

// The runs at one position were made close together, so they share the machine's drift.
Speedup CompareTimes(const std::vector<double>& before, const std::vector<double>& after);

struct EditGains {
  std::vector<Speedup> alone;  // Of each edit.
  // Small gains can each hide in the noise while their sum does not. These edits win only together.
  // They were picked for their luck in these runs, so it takes new runs to confirm that.
  std::vector<size_t> group;
  Speedup together;
  bool is_settled = false;
};

// Each row has the times of a version with one edit more than the row before it.
EditGains MeasureEdits(const std::vector<std::vector<double>>& times);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_FIX_SPEEDUP_H_
