// The advice rules: which expressions are wasteful, and what mending each would save.
#ifndef DEVGUARD_GUARD_CORE_ADVICE_H_
#define DEVGUARD_GUARD_CORE_ADVICE_H_

#include <optional>
#include <vector>

#include "guard/core/costs.h"
#include "guard/core/rules.h"

namespace devguard {

inline constexpr int64_t kAdviceRepeats = 32;
inline constexpr int64_t kLargeCopyBytes = 1'000'000;
inline constexpr int64_t kWidenedBytes = 4096;

struct Advice {
  Rule rule{};
  SpotId spot = kNowhere;
  SpotId cause = kNowhere;
  int64_t count = 0;
  int64_t bytes = 0;
  bool downloads = false;
  bool mask = false;
  bool partial_mask = false;
  std::optional<double> cost_seconds;    // For how long it held the host up.
  std::optional<double> saving_seconds;  // Predicted from the timeline.
};

// At most one for each expression, the costliest first.
std::vector<Advice> FindAdvice(const CostTable& table);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_ADVICE_H_
