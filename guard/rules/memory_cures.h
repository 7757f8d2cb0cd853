// What to do about a GPU that is full of live data. The cure follows from who holds the most.
#ifndef DEVGUARD_GUARD_RULES_MEMORY_CURES_H_
#define DEVGUARD_GUARD_RULES_MEMORY_CURES_H_

#include <array>
#include <string>
#include <vector>

#include "guard/rules/full_gpu.h"

namespace devguard {

using BytesByKind = std::array<int64_t, kMemoryKinds>;

struct FullGpu {
  const FailedAllocation& failed;
  const GpuFill& fill;
  const MemorySurvey& survey;
  const std::vector<MemoryShare>& shares;  // Of that GPU, the largest first.
  const BytesByKind& kinds;
  const Cure& at_site;  // Its "activity" is "loading", "evaluating" or neither.
  FindAdder find_adder;
};

// The message is empty if no cure is known.
Explanation CureForLiveData(const FullGpu& gpu);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MEMORY_CURES_H_
