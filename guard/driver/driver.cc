#include "guard/driver/driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstring>
#include <thread>

namespace devguard {
namespace {

std::atomic<bool> driver_is_loaded = false;
std::array<std::atomic<CUcontext>, kMaxGpus> primary_contexts;

template <typename Handle>
Handle AsHandle(uintptr_t number) {
  return reinterpret_cast<Handle>(number);  // NOLINT(performance-no-int-to-ptr)
}

// Some libraries pass all arguments in one buffer.
const char* ArgumentBuffer(void* const* extra) {
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) return static_cast<const char*>(extra[1]);
  }
  return nullptr;
}

}  // namespace

[[gnu::hot]] void LoadDriver() {
  if (driver_is_loaded.load(std::memory_order_acquire)) [[likely]]
    return;
  void* handle = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return;
#define DEVGUARD_RESOLVE(name)                    \
  if (void* function = dlsym(handle, "cu" #name)) \
    driver.name = reinterpret_cast<decltype(driver.name)>(function);
  DEVGUARD_DRIVER_FUNCTIONS(DEVGUARD_RESOLVE)
#undef DEVGUARD_RESOLVE
  driver_is_loaded = true;
}

[[gnu::hot]] CUcontext PrimaryContext(int gpu) {
  if (gpu < 0 || gpu >= kMaxGpus) return nullptr;
  CUcontext context = primary_contexts[gpu];
  if (context != nullptr) [[likely]]
    return context;
  LoadDriver();
  if (driver.DevicePrimaryCtxRetain(&context, gpu) != CUDA_SUCCESS) return nullptr;
  return primary_contexts[gpu] = context;
}

// Any context on that GPU is right, and a green one must stay, since it has a default stream of
// its own.
[[gnu::hot]] CUcontext ContextFor(int gpu) {
  CUcontext primary = PrimaryContext(gpu);
  CUcontext current = nullptr;
  driver.CtxGetCurrent(&current);
  CUdevice device = -1;
  const bool is_there =
      current == primary ||
      (current != nullptr && driver.CtxGetDevice(&device) == CUDA_SUCCESS && device == gpu);
  return is_there || primary == nullptr ? current : primary;
}

[[gnu::hot]] InContext::InContext(CUcontext context) {
  CUcontext current = nullptr;
  driver.CtxGetCurrent(&current);
  pushed_ =
      context != nullptr && context != current && driver.CtxPushCurrent_v2(context) == CUDA_SUCCESS;
}

[[gnu::hot]] InContext::~InContext() {
  CUcontext popped = nullptr;
  if (pushed_) driver.CtxPopCurrent_v2(&popped);
}

std::optional<Fence> AskAboutStream(uintptr_t handle) {
  LoadDriver();
  auto* stream = AsHandle<CUstream>(handle);
  CUstreamCaptureStatus capture{};
  unsigned flags = 0;
  CUcontext context = nullptr;
  if (driver.StreamIsCapturing(stream, &capture) != CUDA_SUCCESS ||
      capture != CU_STREAM_CAPTURE_STATUS_NONE ||
      driver.StreamGetFlags(stream, &flags) != CUDA_SUCCESS ||
      driver.StreamGetCtx(stream, &context) != CUDA_SUCCESS)
    return std::nullopt;
  return Fence{
      (flags & CU_STREAM_NON_BLOCKING) != 0 ? Fence::kNonBlockingStream : Fence::kBlockingStream,
      handle, reinterpret_cast<uintptr_t>(context)};
}

bool AwaitStream(const Fence& stream, std::chrono::microseconds limit) {
  constexpr std::chrono::microseconds kSpin(500);
  constexpr std::chrono::microseconds kNap(50);
  LoadDriver();
  const InContext context(AsHandle<CUcontext>(stream.device));
  const BesideCaptures beside;
  CUevent event = nullptr;
  if (driver.EventCreate(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return false;
  // The default stream waits for all blocking streams.
  CUresult result = driver.EventRecord(event, stream.type == Fence::kBlockingStream
                                                  ? CU_STREAM_LEGACY
                                                  : AsHandle<CUstream>(stream.handle));
  const auto begin = std::chrono::steady_clock::now();
  if (result == CUDA_SUCCESS) {
    while ((result = driver.EventQuery(event)) == CUDA_ERROR_NOT_READY) {
      const auto waited = std::chrono::steady_clock::now() - begin;
      if (waited > limit) break;
      if (waited > kSpin) std::this_thread::sleep_for(kNap);
    }
  }
  driver.EventDestroy_v2(event);
  return result == CUDA_SUCCESS;
}

void ForEachKernelArgument(CUfunction kernel, void* const* arguments, void* const* extra,
                           absl::FunctionRef<void(uintptr_t)> visit) {
  const char* buffer = arguments == nullptr ? ArgumentBuffer(extra) : nullptr;
  if (arguments == nullptr && buffer == nullptr) return;
  LoadDriver();
  size_t offset = 0;
  size_t bytes = 0;
  // The runtime launches a CUkernel in place of a CUfunction.
  const bool is_function = driver.FuncGetParamInfo(kernel, 0, &offset, &bytes) == CUDA_SUCCESS;
  const auto has_argument = [&](size_t index) {
    return (is_function ? driver.FuncGetParamInfo(kernel, index, &offset, &bytes)
                        : driver.KernelGetParamInfo(reinterpret_cast<CUkernel>(kernel), index,
                                                    &offset, &bytes)) == CUDA_SUCCESS;
  };
  for (size_t index = 0; has_argument(index); ++index) {
    uintptr_t word = 0;
    if (bytes < sizeof(word)) continue;
    std::memcpy(&word, buffer != nullptr ? buffer + offset : arguments[index], sizeof(word));
    visit(word);
  }
}

}  // namespace devguard
