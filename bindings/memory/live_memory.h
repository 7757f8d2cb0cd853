// Live GPU memory, as the table of origins and torch's allocator know it. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_MEMORY_LIVE_MEMORY_H_
#define DEVGUARD_BINDINGS_MEMORY_LIVE_MEMORY_H_

#include <optional>
#include <set>

#include "guard/memory/history.h"
#include "guard/rules/out_of_memory.h"

namespace devguard {

struct TrackedMemory {
  MemoryByOrigin origins;
  std::set<int> gpus;
  int64_t tensors = 0;
};

// Runs no Python.
TrackedMemory LiveTrackedMemory();

// The rest throws. None of it allocates on a GPU.
GpuFill FillOf(int gpu);

void StartSamplingMemory();
bool MemorySampleIsDue();
void SampleMemory(const TrackedMemory& tracked, bool is_last = false);
void SampleLatestStep();  // Only asks the allocator, so its cost does not follow the tensors.
std::optional<MemorySummary> SummarizeMemory();  // With a last sample.

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MEMORY_LIVE_MEMORY_H_
