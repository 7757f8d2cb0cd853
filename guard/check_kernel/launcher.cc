#include "guard/check_kernel/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>
#include <thread>

#include "guard/base/host_memory.h"
#include "guard/base/uncounted.h"
#include "guard/driver/driver.h"

namespace devguard::check_kernel {
namespace {

constexpr char kPtx[] =
#include "check_kernel_ptx.inc"
    ;

constexpr int kElementsPerThread = 4;
// These results follow the blocks' own, and only say that a launch has finished.
constexpr int kMarks = 64;

struct Gpu {
  bool has_kernel = false;
  bool was_tried = false;
};

std::array<Gpu, kMaxGpus> gpus;
CUkernel kernel = nullptr;  // It belongs to no context, so it runs in that of its stream.
BlockResult* block_results = nullptr;
pid_t owner = 0;

CUstream HandleOf(GpuStream stream) {
  return reinterpret_cast<CUstream>(stream.handle);  // NOLINT(performance-no-int-to-ptr)
}

[[gnu::noinline]] void LoadKernel(Gpu& gpu, CUcontext primary) {
  const BesideCaptures beside;
  gpu.was_tried = true;
  if (block_results == nullptr) {
    const InContext lasting(primary);  // A green context may end before the process does.
    void* memory = nullptr;
    if (driver.MemHostAlloc(&memory, (kCheckBlocks + kMarks) * sizeof(BlockResult),
                            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP) != CUDA_SUCCESS)
      return;
    block_results = static_cast<BlockResult*>(memory);
    std::fill_n(block_results, kCheckBlocks + kMarks, BlockResult{});
    owner = getpid();
  }
  CUlibrary library = nullptr;
  if (kernel == nullptr && driver.LibraryLoadData(&library, kPtx, nullptr, nullptr, 0, nullptr,
                                                  nullptr, 0) == CUDA_SUCCESS)
    driver.LibraryGetKernel(&kernel, library, "devguard_check_values");
  // Or else the driver would load it at its first launch.
  CUfunction loaded = nullptr;
  gpu.has_kernel = kernel != nullptr && driver.KernelGetFunction(&loaded, kernel) == CUDA_SUCCESS;
}

Whole BlocksFor(Whole count) {
  return std::clamp<Whole>(1 + (count - 1) / (Whole{kCheckThreads} * kElementsPerThread), 1,
                           kCheckBlocks);
}

bool LaunchKernel(GpuStream stream, CheckArguments arguments) {
  const InContext context(stream.gpu);
  const Uncounted uncounted;
  void* pointers[] = {&arguments};
  return driver.LaunchKernel(reinterpret_cast<CUfunction>(kernel),
                             BlocksFor(arguments.elements.count), 1, 1, kCheckThreads, 1, 1, 0,
                             HandleOf(stream), pointers, nullptr) == CUDA_SUCCESS;
}

Whole* MarkOf(int64_t ticket) { return &block_results[kCheckBlocks + ticket % kMarks].ticket; }

}  // namespace

[[gnu::hot]] bool NeedsLoading(int gpu) {
  return gpu >= 0 && gpu < kMaxGpus && !gpus[gpu].was_tried;
}

void Load(GpuStream stream) {
  if (!CanLaunch(stream) && PrimaryContext(stream.gpu) == nullptr)
    gpus[stream.gpu].was_tried = true;
}

[[gnu::hot, gnu::flatten]] bool CanLaunch(GpuStream stream) {
  CUcontext primary = PrimaryContext(stream.gpu);
  if (primary == nullptr) return false;
  Gpu& gpu = gpus[stream.gpu];
  const InContext context(stream.gpu);
  CUstreamCaptureStatus capture{};
  if (driver.StreamIsCapturing(HandleOf(stream), &capture) != CUDA_SUCCESS ||
      capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return false;
  if (!gpu.was_tried) LoadKernel(gpu, primary);
  return gpu.has_kernel;
}

[[gnu::hot, gnu::flatten]] bool Launch(GpuStream stream, const Elements& elements,
                                       const Bounds& bounds, int64_t ticket) {
  return LaunchKernel(stream, {elements, bounds, ticket, block_results});
}

// Unlike an event, a mark works in any context. Blocks do not wait for each other, so after several
// it takes a launch of its own.
bool LaunchAndMark(GpuStream stream, const Elements& elements, const Bounds& bounds,
                   int64_t ticket) {
  const bool is_small = BlocksFor(elements.count) == 1;
  return (is_small || Launch(stream, elements, bounds, ticket)) &&
         LaunchKernel(stream, {is_small ? elements : Elements{}, bounds, ticket, block_results,
                               MarkOf(ticket)});
}

bool HasFinished(int64_t ticket) {
  return __atomic_load_n(MarkOf(ticket), __ATOMIC_ACQUIRE) >= ticket;
}

bool Await(GpuStream stream, int64_t ticket, std::chrono::microseconds limit) {
  constexpr std::chrono::microseconds kSpin(500);
  constexpr std::chrono::microseconds kNap(50);
  const auto begin = std::chrono::steady_clock::now();
  while (!HasFinished(ticket)) {
    const auto waited = std::chrono::steady_clock::now() - begin;
    if (waited < kSpin) continue;
    // The query shows a lost context, and has a driver that batches launches send them off.
    const InContext context(stream.gpu);
    const BesideCaptures beside;
    if (waited > limit || driver.StreamQuery(HandleOf(stream)) != CUDA_ERROR_NOT_READY)
      return HasFinished(ticket);
    std::this_thread::sleep_for(kNap);
  }
  return true;
}

std::optional<Sighting> SightingOf(int64_t ticket) {
  std::optional<Sighting> found;
  for (const BlockResult& result : std::span(block_results, kCheckBlocks)) {
    if (result.ticket != ticket) continue;
    const Whole last = std::max(found ? found->last : 0, result.sighting.last);
    if (!found || result.sighting.first < found->first) found = result.sighting;
    found->last = last;
  }
  return found;
}

int64_t LatestTicketWithSighting() {
  // A forked child does not get the memory, and resetting the device frees it.
  if (owner != getpid() || !IsHostReadable(block_results)) return 0;
  Whole latest = 0;
  for (const BlockResult& result : std::span(block_results, kCheckBlocks))
    latest = std::max(latest, result.ticket);
  return latest;
}

bool ContextIsDead() {
  LoadDriver();
  const BesideCaptures beside;
  const CUresult result = driver.CtxSynchronize();
  return result == CUDA_ERROR_ILLEGAL_ADDRESS ||
         (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED) ||
         result == CUDA_ERROR_ASSERT;
}

}  // namespace devguard::check_kernel
