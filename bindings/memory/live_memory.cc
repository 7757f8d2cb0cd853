#include "bindings/memory/live_memory.h"

#include <unistd.h>

#include "bindings/guard/containment.h"
#include "bindings/guard/origin_lookup.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

struct Sampling {
  static Sampling& Get() {
    static auto* const sampling = new Sampling;
    if (sampling->process != getpid()) *sampling = {};
    return *sampling;
  }

  pid_t process = getpid();
  MemoryHistory history;
  std::set<int> gpus;
};

double RunSeconds() { return Seconds(NowNs() - Runtime::Get().start_ns()); }

}  // namespace

TrackedMemory LiveTrackedMemory() {
  TrackedMemory tracked;
  if (origins == nullptr) return tracked;
  origins->ForEach([&](void* storage, ExpressionId made) {
    const GpuStorage live = torch.api.describe_storage(storage);
    if (live.bytes == 0) return;
    tracked.origins[made].Add({live.bytes, 1});
    tracked.gpus.insert(live.gpu);
    ++tracked.tensors;
  });
  return tracked;
}

GpuFill FillOf(int gpu) {
  const InsideGuard inside;
  GpuFill fill;
  std::tie(fill.allocated, fill.reserved, std::ignore) = python.allocator_usage(gpu);
  std::tie(fill.free, fill.total, fill.allowed) = python.gpu_capacity(gpu);
  return fill;
}

bool MemorySampleIsDue() { return Sampling::Get().history.IsDue(RunSeconds()); }

void SampleMemory(const TrackedMemory& tracked) {
  Sampling& sampling = Sampling::Get();
  sampling.gpus.insert(tracked.gpus.begin(), tracked.gpus.end());
  if (sampling.gpus.empty()) return;
  MemorySample sample{RunSeconds(), step_counter.backward_passes()};
  int64_t peak_bytes = 0;
  const InsideGuard inside;
  // A copy, because another thread may take its turn while Python runs.
  for (const int gpu : std::set(sampling.gpus)) {
    const auto [allocated, reserved, peak] = python.allocator_usage(gpu);
    sample.allocated_bytes += allocated;
    sample.reserved_bytes += reserved;
    peak_bytes += peak;
  }
  if (peak_bytes > 0) sampling.history.Add(sample, peak_bytes, tracked.origins);
}

std::optional<MemorySummary> SummarizeMemory() {
  SampleMemory(LiveTrackedMemory());
  const MemoryHistory& history = Sampling::Get().history;
  return history.empty() ? std::nullopt : std::optional(history.Summarize(Runtime::Get().sites()));
}

}  // namespace devguard
