// out-of-memory: who has the memory, and why the allocation did not fit.
#ifndef DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_
#define DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "guard/memory/survey.h"
#include "guard/policy/cure.h"

namespace devguard {

struct FailedAllocation {
  int gpu = 0;
  int64_t bytes = 0;  // 0 if torch does not say.
};

// In bytes.
struct GpuFill {
  // What this process could still get.
  int64_t Room() const {
    return std::max<int64_t>(std::min(allowed, reserved + free) - allocated, 0);
  }

  int64_t allocated = 0;
  int64_t reserved = 0;
  int64_t free = 0;
  int64_t total = 0;
  int64_t allowed = 0;  // By set_per_process_memory_fraction.
  std::optional<int64_t> other_processes;
};

// Asks which statement adds to a share's holder, and what to do about that.
using FindAdder = absl::FunctionRef<Cure(const MemoryShare& share)>;

// Nothing for a text that is not that of one of torch's CUDA allocators.
std::optional<FailedAllocation> ParseOutOfMemory(absl::string_view text);

Explanation ExplainOutOfMemory(const FailedAllocation& failed, const GpuFill& fill,
                               const MemorySurvey& survey, const SiteTable& sites,
                               const Cure& at_site, FindAdder find_adder);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_
