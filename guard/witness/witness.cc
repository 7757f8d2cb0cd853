#include "guard/witness/witness.h"

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>

#include "guard/base/host_memory.h"
#include "guard/base/uncounted.h"

namespace devguard::witness {
namespace {

constexpr char kPtx[] =
#include "witness_ptx.inc"
    ;

constexpr int kMaxGpus = 64;
constexpr int kElementsPerThread = 4;

// clang-format off
#define DEVGUARD_DRIVER_FUNCTIONS(ROW) \
  ROW(CtxGetCurrent) \
  ROW(CtxPushCurrent_v2) \
  ROW(CtxPopCurrent_v2) \
  ROW(CtxSynchronize) \
  ROW(DevicePrimaryCtxRetain) \
  ROW(LaunchKernel) \
  ROW(MemHostAlloc) \
  ROW(ModuleGetFunction) \
  ROW(ModuleLoadData) \
  ROW(StreamIsCapturing) \
  ROW(StreamSynchronize) \
  ROW(ThreadExchangeStreamCaptureMode)
// clang-format on

struct Driver {
#define DEVGUARD_POINTER(name) decltype(&cu##name) name = nullptr;
  DEVGUARD_DRIVER_FUNCTIONS(DEVGUARD_POINTER)
#undef DEVGUARD_POINTER
};

struct Gpu {
  CUcontext context = nullptr;
  CUfunction kernel = nullptr;
  bool was_tried = false;
};

Driver driver;
std::array<Gpu, kMaxGpus> gpus;
Testimony* testimonies = nullptr;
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

// The tensor need not be on the thread's current GPU.
class InContext {
 public:
  explicit InContext(int gpu) {
    CUcontext current = nullptr;
    driver.CtxGetCurrent(&current);
    pushed_ =
        current != gpus[gpu].context && driver.CtxPushCurrent_v2(gpus[gpu].context) == CUDA_SUCCESS;
  }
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
  if (testimonies == nullptr) {
    void* memory = nullptr;
    if (driver.MemHostAlloc(&memory, kWitnessBlocks * sizeof(Testimony),
                            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP) != CUDA_SUCCESS)
      return;
    testimonies = static_cast<Testimony*>(memory);
    std::fill_n(testimonies, kWitnessBlocks, Testimony{});
    owner = getpid();
  }
  CUmodule module = nullptr;
  if (driver.ModuleLoadData(&module, kPtx) == CUDA_SUCCESS)
    driver.ModuleGetFunction(&gpu.kernel, module, "devguard_witness");
}

// A forked child does not get the memory, and resetting the device frees it.
std::span<const Testimony> Testimonies() {
  if (owner != getpid() || !IsHostReadable(testimonies)) return {};
  return {testimonies, kWitnessBlocks};
}

}  // namespace

[[gnu::hot, gnu::flatten]] bool CanLaunch(GpuStream stream) {
  if (stream.gpu < 0 || stream.gpu >= kMaxGpus || !LoadDriver()) return false;
  Gpu& gpu = gpus[stream.gpu];
  if (gpu.context == nullptr &&
      driver.DevicePrimaryCtxRetain(&gpu.context, stream.gpu) != CUDA_SUCCESS)
    return false;
  const InContext context(stream.gpu);
  CUstreamCaptureStatus capture{};
  if (driver.StreamIsCapturing(HandleOf(stream), &capture) != CUDA_SUCCESS ||
      capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return false;
  if (!gpu.was_tried) LoadKernel(gpu);
  return gpu.kernel != nullptr;
}

[[gnu::hot, gnu::flatten]] bool Launch(GpuStream stream, const Elements& elements,
                                       const Bounds& bounds, int64_t ticket) {
  const InContext context(stream.gpu);
  WitnessArguments arguments{elements, bounds, ticket, testimonies};
  void* pointers[] = {&arguments};
  const Whole blocks = 1 + (elements.count - 1) / (Whole{kWitnessThreads} * kElementsPerThread);
  return driver.LaunchKernel(gpus[stream.gpu].kernel, std::min<Whole>(blocks, kWitnessBlocks), 1, 1,
                             kWitnessThreads, 1, 1, 0, HandleOf(stream), pointers,
                             nullptr) == CUDA_SUCCESS;
}

bool AwaitStream(GpuStream stream) {
  const InContext context(stream.gpu);
  const BesideCaptures beside;
  return driver.StreamSynchronize(HandleOf(stream)) == CUDA_SUCCESS;
}

std::optional<Sighting> SightingOf(int64_t ticket) {
  std::optional<Sighting> found;
  for (const Testimony& testimony : Testimonies()) {
    if (testimony.ticket != ticket) continue;
    const Whole last = std::max(found ? found->last : 0, testimony.sighting.last);
    if (!found || testimony.sighting.first < found->first) found = testimony.sighting;
    found->last = last;
  }
  return found;
}

int64_t LatestTicketWithSighting() {
  Whole latest = 0;
  for (const Testimony& testimony : Testimonies()) latest = std::max(latest, testimony.ticket);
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

}  // namespace devguard::witness
