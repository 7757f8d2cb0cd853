// What is known about a GPU on which an allocation has failed.
#ifndef DEVGUARD_GUARD_RULES_FULL_GPU_H_
#define DEVGUARD_GUARD_RULES_FULL_GPU_H_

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

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_FULL_GPU_H_
