// memory-growth: a holder that keeps the memory of every step, and is not meant to.
#ifndef DEVGUARD_GUARD_RULES_MEMORY_GROWTH_H_
#define DEVGUARD_GUARD_RULES_MEMORY_GROWTH_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "guard/memory/growth.h"
#include "guard/memory/survey.h"
#include "guard/policy/cure.h"

namespace devguard {

// One holder's part of the lines that are rising.
struct GrowingHolder {
  int holder = Holding::kNoHolder;
  int gpu = 0;
  LiveMemory live;
  int64_t saved_bytes = 0;  // Those that only its graph holds.
  MemoryByOrigin origins;
};

// The largest first. Leaves out small ones, models and optimizers.
std::vector<GrowingHolder> GrowingHolders(const Growth& growth, const MemorySurvey& survey);

struct GrowthWarning {
  Site site;  // The statement that adds to the holder, or else the line that has made the most.
  Explanation explanation;
};

// Nothing if the growth looks meant. `room` is what the GPU has left.
std::optional<GrowthWarning> ExplainGrowth(
    const Growth& growth, const GrowingHolder& growing, const MemorySurvey& survey, int64_t room,
    const SiteTable& sites, absl::FunctionRef<std::optional<Cure>(const Facts& facts)> find_cure);

std::string DescribeEndOfGrowth(const Site& site, int64_t bytes);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MEMORY_GROWTH_H_
