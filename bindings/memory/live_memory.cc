#include "bindings/memory/live_memory.h"

#include <pthread.h>

#include "bindings/guard/containment.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/torch_internals.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

struct Sampling {
  static Sampling& Get() {
    static auto* const sampling = new Sampling;
    return *sampling;
  }

  MemoryHistory history;
  std::set<int> gpus;
  bool is_forked = false;
};

// Far slower. But it knows the simulator, the peaks that a budget has reset, and whether a forked
// child may use CUDA.
AllocatorUsage UsageByPython(int gpu) {
  const InsideGuard inside;
  const auto [allocated, reserved, peak] = python.allocator_usage(gpu);
  return {allocated, reserved, peak};
}

double RunSeconds() { return Seconds(NowNs() - Runtime::Get().start_ns()); }

// With the peak so far.
std::pair<MemorySample, int64_t> AskAllocator(bool is_last) {
  const Sampling& sampling = Sampling::Get();
  const bool needs_python = is_last || sampling.is_forked || Runtime::Get().simulated() ||
                            torch.api.allocator_usage == nullptr;
  MemorySample sample{RunSeconds(), step_counter.backward_passes()};
  int64_t peak_bytes = 0;
  // A copy, because another thread may take its turn while Python runs.
  for (const int gpu : std::set(sampling.gpus)) {
    const AllocatorUsage usage = needs_python ? UsageByPython(gpu) : torch.api.allocator_usage(gpu);
    sample.allocated_bytes += usage.allocated;
    sample.reserved_bytes += usage.reserved;
    peak_bytes += usage.peak;
  }
  return {sample, peak_bytes};
}

}  // namespace

TrackedMemory LiveTrackedMemory() {
  TrackedMemory tracked;
  if (origins == nullptr) return tracked;
  origins->ForEach([&](void* storage, ExpressionId made) {
    const GpuStorage live = torch.api.describe_storage(storage);
    if (live.bytes == 0) return;
    tracked.origins[made].Add(LiveMemory::Of(storage, live.bytes));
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

void StartSamplingMemory() {
  pthread_atfork(nullptr, nullptr, [] { Sampling::Get() = {.is_forked = true}; });
}

void SampleMemory(const TrackedMemory& tracked, bool is_last) {
  Sampling& sampling = Sampling::Get();
  // cudaMallocAsync's figures come from calls to CUDA, which a capture may forbid.
  if (!tracked.gpus.empty() && !is_last && !sampling.is_forked && IsCapturingGraph()) return;
  sampling.gpus.insert(tracked.gpus.begin(), tracked.gpus.end());
  const auto [sample, peak_bytes] = AskAllocator(is_last);
  if (peak_bytes == 0) return;
  is_last ? sampling.history.AddLast(sample, peak_bytes, tracked.origins)
          : sampling.history.Add(sample, peak_bytes, tracked.origins);
}

void SampleLatestStep() {
  Sampling& sampling = Sampling::Get();
  if (sampling.history.empty() || (!sampling.is_forked && IsCapturingGraph())) return;
  sampling.history.SetLatest(AskAllocator(/*is_last=*/false).first);
}

std::optional<MemorySummary> SummarizeMemory() {
  SampleMemory(LiveTrackedMemory(), /*is_last=*/true);
  const MemoryHistory& history = Sampling::Get().history;
  return history.empty() ? std::nullopt : std::optional(history.Summarize(Runtime::Get().sites()));
}

}  // namespace devguard
