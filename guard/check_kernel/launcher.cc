#include "guard/check_kernel/launcher.h"

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>
#include <thread>

#include "guard/base/host_memory.h"
#include "guard/base/uncounted.h"

namespace devguard::check_kernel {
namespace {

constexpr char kPtx[] =
#include "check_kernel_ptx.inc"
    ;

constexpr int kMaxGpus = 64;
constexpr int kElementsPerThread = 4;
// These results follow the blocks' own, and only say that a launch has finished.
constexpr int kMarks = 64;

// clang-format off
#define DEVGUARD_DRIVER_FUNCTIONS(ROW) \
  ROW(CtxGetCurrent) \
  ROW(CtxGetDevice) \
  ROW(CtxPushCurrent_v2) \
  ROW(CtxPopCurrent_v2) \
  ROW(CtxSynchronize) \
  ROW(DevicePrimaryCtxRetain) \
  ROW(KernelGetFunction) \
  ROW(LaunchKernel) \
  ROW(LibraryGetKernel) \
  ROW(LibraryLoadData) \
  ROW(MemHostAlloc) \
  ROW(StreamIsCapturing) \
  ROW(StreamQuery) \
  ROW(ThreadExchangeStreamCaptureMode)
// clang-format on

struct Driver {
#define DEVGUARD_POINTER(name) decltype(&cu##name) name = nullptr;
  DEVGUARD_DRIVER_FUNCTIONS(DEVGUARD_POINTER)
#undef DEVGUARD_POINTER
};

struct Gpu {
  CUcontext primary = nullptr;
  bool has_kernel = false;
  bool was_tried = false;
};

Driver driver;
std::array<Gpu, kMaxGpus> gpus;
CUkernel kernel = nullptr;  // It belongs to no context, so it runs in that of its stream.
BlockResult* block_results = nullptr;
pid_t owner = 0;

bool LoadDriver() {
  if (driver.ThreadExchangeStreamCaptureMode != nullptr) return true;
  void* handle = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
#define DEVGUARD_RESOLVE(name)                                                      \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(handle, "cu" #name)); \
  if (driver.name == nullptr) return false;
  DEVGUARD_DRIVER_FUNCTIONS(DEVGUARD_RESOLVE)
#undef DEVGUARD_RESOLVE
  return true;
}

// Where torch's operator will run, if the thread is not there yet. Any context on that GPU is
// right, and a green one must stay, since it has a default stream of its own.
CUcontext ContextToEnter(int gpu) {
  CUcontext current = nullptr;
  driver.CtxGetCurrent(&current);
  CUdevice device = -1;
  const bool is_there =
      current == gpus[gpu].primary ||
      (current != nullptr && driver.CtxGetDevice(&device) == CUDA_SUCCESS && device == gpu);
  return is_there ? nullptr : gpus[gpu].primary;
}

class InContext {
 public:
  explicit InContext(CUcontext context)
      : pushed_(context != nullptr && driver.CtxPushCurrent_v2(context) == CUDA_SUCCESS) {}
  explicit InContext(int gpu) : InContext(ContextToEnter(gpu)) {}
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    CUcontext popped = nullptr;
    if (pushed_) driver.CtxPopCurrent_v2(&popped);
  }

 private:
  bool pushed_;
};

// While it lives, this thread's calls cannot spoil a capture that runs on another stream.
class BesideCaptures {
 public:
  BesideCaptures() { driver.ThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures() { driver.ThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  Uncounted uncounted_;
};

CUstream HandleOf(GpuStream stream) {
  return reinterpret_cast<CUstream>(stream.handle);  // NOLINT(performance-no-int-to-ptr)
}

[[gnu::noinline]] void LoadKernel(Gpu& gpu) {
  const BesideCaptures beside;
  gpu.was_tried = true;
  if (block_results == nullptr) {
    const InContext lasting(gpu.primary);  // A green context may end before the process does.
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

bool LaunchKernel(GpuStream stream, CheckArguments arguments) {
  const InContext context(stream.gpu);
  void* pointers[] = {&arguments};
  const Whole blocks =
      1 + (arguments.elements.count - 1) / (Whole{kCheckThreads} * kElementsPerThread);
  return driver.LaunchKernel(reinterpret_cast<CUfunction>(kernel),
                             std::min<Whole>(blocks, kCheckBlocks), 1, 1, kCheckThreads, 1, 1, 0,
                             HandleOf(stream), pointers, nullptr) == CUDA_SUCCESS;
}

BlockResult* MarkOf(int64_t ticket) { return block_results + kCheckBlocks + ticket % kMarks; }

// A forked child does not get the memory, and resetting the device frees it.
std::span<const BlockResult> BlockResults() {
  if (owner != getpid() || !IsHostReadable(block_results)) return {};
  return {block_results, kCheckBlocks};
}

}  // namespace

[[gnu::hot]] bool NeedsLoading(int gpu) {
  return gpu >= 0 && gpu < kMaxGpus && !gpus[gpu].was_tried;
}

void Load(GpuStream stream) {
  if (LoadDriver()) {
    CanLaunch(stream);
  } else {
    gpus[stream.gpu].was_tried = true;
  }
}

[[gnu::hot, gnu::flatten]] bool CanLaunch(GpuStream stream) {
  if (stream.gpu < 0 || stream.gpu >= kMaxGpus || !LoadDriver()) return false;
  Gpu& gpu = gpus[stream.gpu];
  if (gpu.primary == nullptr &&
      driver.DevicePrimaryCtxRetain(&gpu.primary, stream.gpu) != CUDA_SUCCESS)
    return false;
  const InContext context(stream.gpu);
  CUstreamCaptureStatus capture{};
  if (driver.StreamIsCapturing(HandleOf(stream), &capture) != CUDA_SUCCESS ||
      capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return false;
  if (!gpu.was_tried) LoadKernel(gpu);
  return gpu.has_kernel;
}

[[gnu::hot, gnu::flatten]] bool Launch(GpuStream stream, const Elements& elements,
                                       const Bounds& bounds, int64_t ticket) {
  return LaunchKernel(stream, {elements, bounds, ticket, block_results});
}

// The mark is a second launch, for which no value is in bounds. Unlike an event, it works in any
// context.
bool LaunchAndMark(GpuStream stream, const Elements& elements, const Bounds& bounds,
                   int64_t ticket) {
  return Launch(stream, elements, bounds, ticket) &&
         LaunchKernel(stream, {{elements.data, 1, elements.type},
                               {.lowest = 1, .highest = 0},
                               ticket,
                               MarkOf(ticket)});
}

bool HasFinished(int64_t ticket) {
  return __atomic_load_n(&MarkOf(ticket)->ticket, __ATOMIC_ACQUIRE) >= ticket;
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
  for (const BlockResult& result : BlockResults()) {
    if (result.ticket != ticket) continue;
    const Whole last = std::max(found ? found->last : 0, result.sighting.last);
    if (!found || result.sighting.first < found->first) found = result.sighting;
    found->last = last;
  }
  return found;
}

int64_t LatestTicketWithSighting() {
  Whole latest = 0;
  for (const BlockResult& result : BlockResults()) latest = std::max(latest, result.ticket);
  return latest;
}

bool ContextIsDead() {
  if (!LoadDriver()) return false;
  const BesideCaptures beside;
  const CUresult result = driver.CtxSynchronize();
  return result == CUDA_ERROR_ILLEGAL_ADDRESS ||
         (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED) ||
         result == CUDA_ERROR_ASSERT;
}

}  // namespace devguard::check_kernel
