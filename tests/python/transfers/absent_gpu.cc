// Preloaded where there is no GPU, so that torch's real CUDA libraries make their real calls to the
// runtime. Copies move data and kernels do nothing. It also answers as the driver, and as a CUPTI
// that has one subscriber and calls it for directed copies and for stream syncs.
#include <cupti.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

template <typename Value, typename Given>
cudaError_t Give(Value* result, Given value) {
  if (result != nullptr) *result = static_cast<Value>(value);
  return cudaSuccess;
}

template <typename Handle>
cudaError_t Make(Handle* handle) {
  return Give(handle, std::malloc(1));
}

struct Pinned {
  const char* begin;
  const char* end;
} pinned[4096];
int pinned_count = 0;
auto* const context = reinterpret_cast<CUcontext>(&pinned_count);

CUpti_CallbackFunc subscriber = nullptr;
std::array<bool, 4096> enabled;

template <typename Params>
cudaError_t Announce(CUpti_CallbackId id, const Params& params) {
  uint64_t scratch = 0;
  CUresult result = CUDA_SUCCESS;
  for (const auto site : {CUPTI_API_ENTER, CUPTI_API_EXIT}) {
    const CUpti_CallbackData call{site, "", &params, &result, "", context, 0, &scratch};
    if (enabled[id]) subscriber(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &call);
  }
  return cudaSuccess;
}

}  // namespace

#define DOES_NOTHING(name)          \
  int Skip_##name() __asm__(#name); \
  int Skip_##name() { return 0; }

extern "C" {

DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaFree)
DOES_NOTHING(cudaFreeHost)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaMemsetAsync)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(cudaSetDevice)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cuInit)
DOES_NOTHING(cuptiActivityDisable)
DOES_NOTHING(cuptiActivityEnable)
DOES_NOTHING(cuptiActivityEnableCudaEventDeviceTimestamps)
DOES_NOTHING(cuptiActivityEnableDriverApi)
DOES_NOTHING(cuptiActivityEnableRuntimeApi)
DOES_NOTHING(cuptiActivityFlushAll)
DOES_NOTHING(cuptiActivityGetNextRecord)
DOES_NOTHING(cuptiActivityGetNumDroppedRecords)
DOES_NOTHING(cuptiActivityPopExternalCorrelationId)
DOES_NOTHING(cuptiActivityPushExternalCorrelationId)
DOES_NOTHING(cuptiActivityRegisterCallbacks)
DOES_NOTHING(cuptiActivityRegisterTimestampCallback)
DOES_NOTHING(cuptiActivitySetAttribute)
DOES_NOTHING(cuptiGetCallbackName)
DOES_NOTHING(cuptiGetResultString)
DOES_NOTHING(cuptiGetTimestamp)

// Tests read the first, and set the second.
int detachments = 0;
void (*during_copy)() = nullptr;

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize() {
  ++detachments;
  return cuptiUnsubscribe(nullptr);
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle /*handle*/,
                              CUpti_CallbackDomain domain) {
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) enabled.fill(on != 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* /*user*/) {
  if (subscriber != nullptr) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  subscriber = callback;
  Make(handle);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle /*handle*/) {
  subscriber = nullptr;
  enabled = {};
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle /*handle*/,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) enabled[id] = on != 0;
  return CUPTI_SUCCESS;
}

// torch gets as far as setting the stream, and then raises.
int cusolverDnCreate() { return 0; }
int cusolverDnSetStream() { return 1; }

CUresult cuCtxGetCurrent(CUcontext* current) {
  *current = context;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  Announce(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount, cuDeviceGetCount_params{count});
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  if (device != 0) std::abort();  // compute-sanitizer would report this call.
  *active = 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceCount(int* count) { return Give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return Give(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return Give(version, CUDART_VERSION); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Give(free, *total = size_t{1} << 33);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "No GPU", .totalGlobalMem = size_t{1} << 33, .warpSize = 32};
  properties->major = 9;
  for (int* limit : {&properties->maxThreadsPerBlock, &properties->maxThreadsPerMultiProcessor,
                     &properties->multiProcessorCount, &properties->maxGridSize[0]})
    *limit = 1024;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return Give(memory, std::aligned_alloc(512, (bytes + 511) / 512 * 512));
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  cudaMalloc(memory, bytes);
  pinned[pinned_count++] = {static_cast<char*>(*memory), static_cast<char*>(*memory) + bytes};
  return Announce(CUPTI_DRIVER_TRACE_CBID_cuMemHostAlloc, cuMemHostAlloc_params{memory, bytes});
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  for (const Pinned& range : pinned) {
    if (range.begin <= address && address < range.end) attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (during_copy != nullptr) during_copy();
  std::memmove(to, from, bytes);
  // The three calls' parameters have one layout.
  return Announce(
      kind == cudaMemcpyHostToDevice   ? CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2
      : kind == cudaMemcpyDeviceToHost ? CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2
                                       : CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoDAsync_v2,
      cuMemcpyDtoHAsync_v2_params{to, reinterpret_cast<CUdeviceptr>(from), bytes, stream});
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Announce(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return Make(event); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return Make(stream);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return Give(least, (*greatest = -1) + 1);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return Give(status, cudaStreamCaptureStatusNone);
}

}  // extern "C"
