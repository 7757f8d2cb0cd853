// shared-gpu: the test, the message and the hint.
#ifndef DEVGUARD_GUARD_RULES_SHARED_GPU_H_
#define DEVGUARD_GUARD_RULES_SHARED_GPU_H_

#include <optional>
#include <string>
#include <vector>

#include "guard/policy/findings.h"

namespace devguard {

// The GPU that a rank or worker computes on, and those that it could have used. All are UUIDs.
struct GpuChoice {
  std::string process;
  std::string host;
  std::string gpu;
  std::vector<std::string> visible;
};

// Set if several share a GPU while another on their host idles.
std::optional<Explanation> ExplainSharedGpu(const std::vector<GpuChoice>& choices, bool are_ranks);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_SHARED_GPU_H_
