// out-of-memory: who has the memory, and why the allocation did not fit.
#ifndef DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_
#define DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_

#include <optional>

#include "guard/rules/full_gpu.h"

namespace devguard {

// Nothing for a text that is not that of one of torch's CUDA allocators.
std::optional<FailedAllocation> ParseOutOfMemory(absl::string_view text);

Explanation ExplainOutOfMemory(const FailedAllocation& failed, const GpuFill& fill,
                               const MemorySurvey& survey, const SiteTable& sites,
                               const Cure& at_site, FindAdder find_adder);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_
