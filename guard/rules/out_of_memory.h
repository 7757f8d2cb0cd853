// out-of-memory: who has the memory, and why the allocation did not fit.
#ifndef DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_
#define DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_

#include <optional>

#include "guard/memory/survey.h"
#include "guard/policy/evidence.h"

namespace devguard {

struct FailedAllocation {
  int gpu = 0;
  int64_t bytes = 0;  // 0 if torch does not say.
};
// Nothing for a text that is not that of one of torch's CUDA allocators.
std::optional<FailedAllocation> ParseOutOfMemory(absl::string_view text);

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

// Mirrored in _devguard/analysis/memory_evidence.py.
struct FullGpuEvidence {
  std::string source;
  std::string evaluated_module;       // In eval mode, with no backward pass in sight.
  std::optional<Excerpt> evaluation;  // The statement that is calling it.
  std::string torch;                  // How that file spells torch.
  bool expands_segments = false;      // Also with cudaMallocAsync, whose pool always does.
};

Explanation ExplainOutOfMemory(const FailedAllocation& failed, const GpuFill& fill,
                               const MemorySurvey& survey, const SiteTable& sites,
                               const FullGpuEvidence& evidence);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_OUT_OF_MEMORY_H_
