#include "guard/import_slots/runtime_calls.h"

#include <cuda_runtime_api.h>
#include <cupti.h>
#include <dlfcn.h>

#include <atomic>

#include "guard/driver/driver.h"

namespace devguard {
namespace {

std::atomic<const DriverListener*> transfer_listener = nullptr;  // Null while none is reported.

#define DRIVER(name) CUPTI_DRIVER_TRACE_CBID_##name

// Such a call is not counted, so the ledger loses nothing if it goes unseen.
constexpr bool kOnlyOrders = true;

template <typename Params>
cudaError_t RunAs(const auto& run, CUpti_CallbackId id, const Params& params,
                  bool only_orders = false) {
  const DriverListener* listener = transfer_listener.load(std::memory_order_acquire);
  if (listener == nullptr) {
    const cudaError_t error = run();
    // CUPTI saw this call begin, and may have been given up before it ended.
    listener = transfer_listener.load(std::memory_order_acquire);
    if (listener != nullptr) (only_orders ? listener->lost_order : listener->source_changed)();
    return error;
  }
  uint64_t scratch = 0;
  CUresult result = CUDA_SUCCESS;
  CUpti_CallbackData call{.callbackSite = CUPTI_API_ENTER,
                          .functionParams = &params,
                          .functionReturnValue = &result,
                          .correlationData = &scratch};
  driver.CtxGetCurrent(&call.context);
  OnDriverCall(id, call, *listener);
  const cudaError_t error = run();
  // If CUPTI has taken over meanwhile, it may or may not have reported this call.
  if (transfer_listener.load(std::memory_order_relaxed) == nullptr) [[unlikely]] {
    (only_orders ? listener->lost_order : listener->source_changed)();
    return error;
  }
  result = static_cast<CUresult>(error);  // Success and the errors of captures have equal numbers.
  call.callbackSite = CUPTI_API_EXIT;
  // A thread's first call gives it a context.
  if (call.context == nullptr) driver.CtxGetCurrent(&call.context);
  OnDriverCall(id, call, *listener);
  return error;
}

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// With a stream, the copy is asynchronous.
constexpr auto kMemcpy = [](const auto& run, void* to, const void* from, size_t bytes,
                            cudaMemcpyKind kind, auto... stream) {
  constexpr bool kAsync = sizeof...(stream) > 0;
  // The blocking calls have the same parameters, but for the last.
  switch (kind) {
    case cudaMemcpyDeviceToHost:
      return RunAs(run, kAsync ? DRIVER(cuMemcpyDtoHAsync_v2) : DRIVER(cuMemcpyDtoH_v2),
                   cuMemcpyDtoHAsync_v2_params{to, Address(from), bytes, stream...});
    case cudaMemcpyHostToDevice:
      return RunAs(run, kAsync ? DRIVER(cuMemcpyHtoDAsync_v2) : DRIVER(cuMemcpyHtoD_v2),
                   cuMemcpyHtoDAsync_v2_params{Address(to), from, bytes, stream...});
    case cudaMemcpyDeviceToDevice:
      return RunAs(run, kAsync ? DRIVER(cuMemcpyDtoDAsync_v2) : DRIVER(cuMemcpyDtoD_v2),
                   cuMemcpyDtoDAsync_v2_params{Address(to), Address(from), bytes, stream...});
    default:
      return RunAs(run, kAsync ? DRIVER(cuMemcpyAsync) : DRIVER(cuMemcpy),
                   cuMemcpyAsync_params{Address(to), Address(from), bytes, stream...});
  }
};

// A symbol's address is that of its stand-in on the host. Null is never the host's.
constexpr auto kMemcpyToSymbol = [](const auto& run, const void* /*symbol*/, const void* from,
                                    size_t bytes, size_t /*offset*/, cudaMemcpyKind kind,
                                    auto... stream) {
  return kMemcpy(run, nullptr, from, bytes, kind, stream...);
};

constexpr auto kMemcpyFromSymbol = [](const auto& run, void* to, const void* /*symbol*/,
                                      size_t bytes, size_t /*offset*/, cudaMemcpyKind kind,
                                      auto... stream) {
  return kMemcpy(run, to, nullptr, bytes, kind, stream...);
};

constexpr auto kMemcpy2D = [](const auto& run, void* to, size_t /*to_pitch*/, const void* from,
                              size_t /*from_pitch*/, size_t width, size_t height,
                              cudaMemcpyKind kind, auto... stream) {
  const auto side = [kind](cudaMemcpyKind crossing) {
    if (kind == cudaMemcpyDefault) return CU_MEMORYTYPE_UNIFIED;
    return kind == crossing || kind == cudaMemcpyHostToHost ? CU_MEMORYTYPE_HOST
                                                            : CU_MEMORYTYPE_DEVICE;
  };
  const CUDA_MEMCPY2D shape{.srcMemoryType = side(cudaMemcpyHostToDevice),
                            .srcHost = from,
                            .srcDevice = Address(from),
                            .dstMemoryType = side(cudaMemcpyDeviceToHost),
                            .dstHost = to,
                            .dstDevice = Address(to),
                            .WidthInBytes = width,
                            .Height = height};
  return RunAs(run, sizeof...(stream) > 0 ? DRIVER(cuMemcpy2DAsync_v2) : DRIVER(cuMemcpy2D_v2),
               cuMemcpy2DAsync_v2_params{&shape, stream...});
};

constexpr auto kMemcpyPeer = [](const auto& run, void* to, int /*to_gpu*/, const void* from,
                                int /*from_gpu*/, size_t bytes, auto... stream) {
  return RunAs(
      run, sizeof...(stream) > 0 ? DRIVER(cuMemcpyPeerAsync) : DRIVER(cuMemcpyPeer),
      cuMemcpyPeerAsync_params{Address(to), nullptr, Address(from), nullptr, bytes, stream...});
};

// For a call of which only the first parameter matters, a handle or an address.
template <CUpti_CallbackId kId, bool kIsOrdering = false>
constexpr auto kOnHandle = [](const auto& run, const void* handle, auto... /*rest*/) {
  return RunAs(run, kId, handle, kIsOrdering);
};

constexpr auto kDeviceSynchronize = [](const auto& run) {
  return RunAs(run, DRIVER(cuCtxSynchronize), nullptr);
};

constexpr auto kDeviceSetLimit = [](const auto& run, auto... /*limit*/) {
  return RunAs(run, DRIVER(cuCtxSetLimit), nullptr);
};

template <CUpti_CallbackId kId>
constexpr auto kAllocate = [](const auto& run, void** address, size_t bytes, auto... /*flags*/) {
  return RunAs(run, kId, cuMemAllocHost_v2_params{address, bytes});
};

constexpr auto kHostRegister = [](const auto& run, void* address, size_t bytes, unsigned flags) {
  return RunAs(run, DRIVER(cuMemHostRegister_v2),
               cuMemHostRegister_v2_params{address, bytes, flags});
};

constexpr auto kStreamCreate = [](const auto& run, cudaStream_t* stream, unsigned flags = 0,
                                  int /*priority*/ = 0) {
  return RunAs(run, DRIVER(cuStreamCreate), cuStreamCreate_params{stream, flags});
};

constexpr auto kEventRecord = [](const auto& run, cudaEvent_t event, cudaStream_t stream,
                                 unsigned flags = 0) {
  return RunAs(run, DRIVER(cuEventRecordWithFlags),
               cuEventRecordWithFlags_params{event, stream, flags}, kOnlyOrders);
};

constexpr auto kStreamWaitEvent = [](const auto& run, cudaStream_t stream, cudaEvent_t event,
                                     unsigned flags) {
  return RunAs(run, DRIVER(cuStreamWaitEvent), cuStreamWaitEvent_params{stream, event, flags},
               kOnlyOrders);
};

}  // namespace

// The suffix is that of the same function in code that is built for per-thread default streams.
#define WRAP_AS(name, text, ...) \
  Wrapping<decltype(name), decltype(__VA_ARGS__), __COUNTER__>::Named(text)
#define WRAP(name, ...) WRAP_AS(name, #name, __VA_ARGS__)
#define WRAP_BOTH(name, suffix, ...) \
  WRAP(name, __VA_ARGS__), WRAP_AS(name, #name #suffix, __VA_ARGS__)

const Wrapper* FindRuntimeWrapper(absl::string_view name) {
  static const Wrapper kWrappers[] = {
      WRAP_BOTH(cudaMemcpy, _ptds, kMemcpy),
      WRAP_BOTH(cudaMemcpyAsync, _ptsz, kMemcpy),
      WRAP_BOTH(cudaMemcpy2D, _ptds, kMemcpy2D),
      WRAP_BOTH(cudaMemcpy2DAsync, _ptsz, kMemcpy2D),
      WRAP_BOTH(cudaMemcpyToSymbol, _ptds, kMemcpyToSymbol),
      WRAP_BOTH(cudaMemcpyToSymbolAsync, _ptsz, kMemcpyToSymbol),
      WRAP_BOTH(cudaMemcpyFromSymbol, _ptds, kMemcpyFromSymbol),
      WRAP_BOTH(cudaMemcpyFromSymbolAsync, _ptsz, kMemcpyFromSymbol),
      WRAP(cudaMemcpyPeer, kMemcpyPeer),
      WRAP(cudaMemcpyPeerAsync, kMemcpyPeer),

      WRAP_BOTH(cudaStreamSynchronize, _ptsz, kOnHandle<DRIVER(cuStreamSynchronize)>),
      WRAP(cudaEventSynchronize, kOnHandle<DRIVER(cuEventSynchronize)>),
      WRAP(cudaDeviceSynchronize, kDeviceSynchronize),
      WRAP(cudaDeviceSetLimit, kDeviceSetLimit),
      WRAP(cudaFree, kOnHandle<DRIVER(cuMemFree_v2)>),
      WRAP(cudaFreeHost, kOnHandle<DRIVER(cuMemFreeHost)>),
      WRAP(cudaFreeArray, kOnHandle<DRIVER(cuArrayDestroy)>),
      WRAP(cudaHostUnregister, kOnHandle<DRIVER(cuMemHostUnregister)>),
      WRAP_BOTH(cudaMemset, _ptds, kOnHandle<DRIVER(cuMemsetD8_v2)>),
      WRAP_BOTH(cudaMemset2D, _ptds, kOnHandle<DRIVER(cuMemsetD2D8_v2)>),

      WRAP(cudaHostAlloc, kAllocate<DRIVER(cuMemHostAlloc)>),
      WRAP(cudaMallocHost, kAllocate<DRIVER(cuMemHostAlloc)>),
      WRAP(cudaMallocManaged, kAllocate<DRIVER(cuMemAllocManaged)>),
      WRAP(cudaHostRegister, kHostRegister),
      WRAP(cudaStreamCreate, kStreamCreate),
      WRAP(cudaStreamCreateWithFlags, kStreamCreate),
      WRAP(cudaStreamCreateWithPriority, kStreamCreate),
      WRAP_BOTH(cudaStreamBeginCapture, _ptsz, kOnHandle<DRIVER(cuStreamBeginCapture_v2)>),
      WRAP_BOTH(cudaStreamBeginCaptureToGraph, _ptsz, kOnHandle<DRIVER(cuStreamBeginCapture_v2)>),
      WRAP_BOTH(cudaStreamEndCapture, _ptsz, kOnHandle<DRIVER(cuStreamEndCapture)>),

      WRAP_BOTH(cudaEventRecord, _ptsz, kEventRecord),
      WRAP_BOTH(cudaEventRecordWithFlags, _ptsz, kEventRecord),
      WRAP_BOTH(cudaStreamWaitEvent, _ptsz, kStreamWaitEvent),
      WRAP(cudaEventQuery, kOnHandle<DRIVER(cuEventQuery), kOnlyOrders>),
      WRAP_BOTH(cudaStreamQuery, _ptsz, kOnHandle<DRIVER(cuStreamQuery), kOnlyOrders>),
      WRAP(cudaStreamDestroy, kOnHandle<DRIVER(cuStreamDestroy_v2), kOnlyOrders>),
      WRAP_BOTH(cudaLaunchHostFunc, _ptsz, kOnHandle<DRIVER(cuLaunchHostFunc), kOnlyOrders>),
      WRAP_BOTH(cudaStreamAddCallback, _ptsz, kOnHandle<DRIVER(cuLaunchHostFunc), kOnlyOrders>),
  };
  for (const Wrapper& wrapper : kWrappers) {
    if (wrapper.name == name) return &wrapper;
  }
  return nullptr;
}

void StartRuntimeCalls(const DriverListener& listener) {
  // The runtime itself loads the driver only inside its first call.
  [[maybe_unused]] static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  LoadDriver();
  transfer_listener = &listener;
}

void StopRuntimeCalls() { transfer_listener = nullptr; }

bool RuntimeCallsAreReported() { return transfer_listener != nullptr; }

}  // namespace devguard
