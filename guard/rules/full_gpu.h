// What is known about a GPU on which an allocation has failed.
#ifndef DEVGUARD_GUARD_RULES_FULL_GPU_H_
#define DEVGUARD_GUARD_RULES_FULL_GPU_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "guard/memory/survey.h"
#include "guard/policy/evidence.h"
#include "guard/rules/memory_growth.h"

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

// Mirrored in _devguard/analysis/memory_evidence.py.
struct FullGpuEvidence {
  std::string source;
  std::string evaluated_module;       // In eval mode, with no backward pass in sight.
  std::optional<Excerpt> evaluation;  // The statement that is calling it.
  std::string torch;                  // How that file spells torch.
  bool expands_segments = false;      // Also with cudaMallocAsync, whose pool always does.
  bool is_loading = false;            // The allocation is torch.load's.
  std::optional<SourceCall> load;     // If its result only goes to load_state_dict.
};

// Finds the statement that adds to a share's holder.
using FindAdder = absl::FunctionRef<GrowthEvidence(const MemoryShare& share)>;

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_FULL_GPU_H_
