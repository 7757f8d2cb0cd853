#include "cupti_hooks/driver_calls.h"

#include <cupti.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <new>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "guard/core/clock.h"

namespace devguard {
namespace {

using Kind = TransferKind;

// A copy made while this thread captures a graph moves nothing yet.
thread_local int open_captures = 0;
std::atomic<bool> has_captured = false;  // Cheaper to read.

// The driver reserves device addresses without access rights, so the kernel can tell the two
// apart. Asking CUDA is not allowed in a callback.
bool OnHost(CUdeviceptr address) {
  const int saved = errno;
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{reinterpret_cast<void*>(address), 1};  // NOLINT(performance-no-int-to-ptr)
  const bool readable = process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1;
  errno = saved;
  return readable;
}

bool OnHost(CUmemorytype type, CUdeviceptr address) {
  return type == CU_MEMORYTYPE_UNIFIED ? OnHost(address) : type == CU_MEMORYTYPE_HOST;
}

std::optional<Kind> Direction(bool from_host, bool to_host) {
  if (from_host) return to_host ? std::nullopt : std::optional(Kind::kHostToDevice);
  return to_host ? Kind::kDeviceToHost : Kind::kDeviceToDevice;
}

template <typename Params>
const Params& ParamsOf(const CUpti_CallbackData& call) {
  return *static_cast<const Params*>(call.functionParams);
}

// Null and CU_STREAM_LEGACY are the same stream.
Fence FenceOf(const void* handle) {
  return handle == CU_STREAM_LEGACY ? 0 : reinterpret_cast<Fence>(handle);
}

struct Copy {
  std::optional<Kind> kind;  // Absent between two host buffers.
  size_t bytes = 0;
  const void* host = nullptr;
};
using Copies = absl::InlinedVector<Copy, 1>;

// The per-thread-stream variants of a call have the same parameters.
template <typename Params, Kind kKind>
Copies Directed(const Params& copy) {
  const void* host = nullptr;
  if constexpr (requires { copy.srcHost; }) host = copy.srcHost;
  if constexpr (requires { copy.dstHost; }) host = copy.dstHost;
  return {{kKind, copy.ByteCount, host}};
}

template <typename Params>
Copies Unified(const Params& copy) {
  return {{Direction(OnHost(copy.src), OnHost(copy.dst)), copy.ByteCount}};
}

template <typename Params>
Copies Pitched(const Params& params) {
  const auto& copy = *params.pCopy;
  size_t bytes = copy.WidthInBytes * copy.Height;
  if constexpr (requires { copy.Depth; }) bytes *= copy.Depth;
  if constexpr (requires { copy.srcContext; }) return {{Kind::kPeer, bytes}};
  return {{Direction(OnHost(copy.srcMemoryType, copy.srcDevice),
                     OnHost(copy.dstMemoryType, copy.dstDevice)),
           bytes}};
}

template <typename Params>
Copies Batch(const Params& batch) {
  Copies copies;
  for (size_t i = 0; i < batch.count; ++i) {
    copies.push_back({Direction(OnHost(batch.srcs[i]), OnHost(batch.dsts[i])), batch.sizes[i]});
  }
  return copies;
}

bool Succeeded(const CUpti_CallbackData& call) {
  return call.callbackSite == CUPTI_API_EXIT &&
         *static_cast<const CUresult*>(call.functionReturnValue) == CUDA_SUCCESS;
}

[[gnu::hot]] void ReportCopies(const Copies& copies, Fence stream, const CUpti_CallbackData& call,
                               const DriverListener& listener) {
  const auto begin_ns = QuickClock::ToNs(*call.correlationData);
  int64_t blocked_ns = QuickClock::NowNs() - begin_ns;
  for (const Copy& copy : copies) {
    if (!copy.kind || copy.bytes == 0) continue;
    if (has_captured.load(std::memory_order_relaxed) && open_captures > 0)
      return listener.captured_copy();
    // A batch blocks once.
    listener.transfer({*copy.kind,
                       static_cast<int64_t>(copy.bytes),
                       stream,
                       copy.host,
                       {},
                       begin_ns,
                       std::exchange(blocked_ns, 0),
                       call.correlationId});
  }
}

template <typename Params, Copies (*kRead)(const Params&)>
[[gnu::hot]] void OnCopy(const CUpti_CallbackData& call, const DriverListener& listener) {
  if (!Succeeded(call)) return;
  const auto& params = ParamsOf<Params>(call);
  Fence stream = 0;
  if constexpr (requires { params.hStream; }) stream = FenceOf(params.hStream);
  ReportCopies(kRead(params), stream, call, listener);
}

// The bookkeeping comes before the wait, where the GPU's own work hides it. A stream or an event
// is the first parameter.
template <TransferEvent::Awaits kAwaits>
[[gnu::hot]] void OnSync(const CUpti_CallbackData& call, const DriverListener& listener) {
  const Fence fence = kAwaits == TransferEvent::kDevice ? 0 : FenceOf(ParamsOf<const void*>(call));
  listener.transfer(
      {.kind = Kind::kSync, .fence = fence, .awaits = kAwaits, .begin_ns = QuickClock::NowNs()});
}

// A capture is over even if ending it reports an error.
void OnBeginCapture(const CUpti_CallbackData& call, const DriverListener& /*listener*/) {
  has_captured = true;
  open_captures += Succeeded(call) ? 1 : 0;
}
void OnEndCapture(const CUpti_CallbackData& /*call*/, const DriverListener& /*listener*/) {
  open_captures -= open_captures > 0 ? 1 : 0;
}

void OnRecord(const CUpti_CallbackData& call, const DriverListener& listener) {
  const auto& record = ParamsOf<cuEventRecord_params>(call);
  listener.order(FenceOf(record.hStream), FenceOf(record.hEvent), true);
}

void OnStreamWait(const CUpti_CallbackData& call, const DriverListener& listener) {
  const auto& wait = ParamsOf<cuStreamWaitEvent_params>(call);
  listener.order(FenceOf(wait.hEvent), FenceOf(wait.hStream), false);
}

void OnLaunch(const CUpti_CallbackData& call, const DriverListener& listener) {
  listener.launch(call.correlationId);
}

struct Watch {
  enum Role : uint8_t { kAtEntry, kAtExit, kSync };  // A sync is handled at its entry.

  void (*handle)(const CUpti_CallbackData& call, const DriverListener& listener) = nullptr;
  Role role = kAtExit;
  CallGroup group = CallGroup::kTransfers;
};
using WatchTable = std::array<Watch, CUPTI_DRIVER_TRACE_CBID_SIZE>;

#define CALL(name, ...) table[CUPTI_DRIVER_TRACE_CBID_##name] = __VA_ARGS__
#define CALLS(name, suffix, ...) CALL(name, CALL(name##suffix, __VA_ARGS__))
#define DIRECTED(name, suffix, kind) \
  CALLS(name, suffix, Watch{OnCopy<name##_params, Directed<name##_params, Kind::kind>>})
#define SHAPED(name, suffix, reader) \
  CALLS(name, suffix, Watch{OnCopy<name##_params, reader<name##_params>>})

constexpr WatchTable kWatches = [] {
  WatchTable table{};
  DIRECTED(cuMemcpyHtoD_v2, _ptds, kHostToDevice);
  DIRECTED(cuMemcpyHtoDAsync_v2, _ptsz, kHostToDevice);
  DIRECTED(cuMemcpyHtoA_v2, _ptds, kHostToDevice);
  DIRECTED(cuMemcpyHtoAAsync_v2, _ptsz, kHostToDevice);
  DIRECTED(cuMemcpyDtoH_v2, _ptds, kDeviceToHost);
  DIRECTED(cuMemcpyDtoHAsync_v2, _ptsz, kDeviceToHost);
  DIRECTED(cuMemcpyAtoH_v2, _ptds, kDeviceToHost);
  DIRECTED(cuMemcpyAtoHAsync_v2, _ptsz, kDeviceToHost);
  DIRECTED(cuMemcpyDtoD_v2, _ptds, kDeviceToDevice);
  DIRECTED(cuMemcpyDtoDAsync_v2, _ptsz, kDeviceToDevice);
  DIRECTED(cuMemcpyDtoA_v2, _ptds, kDeviceToDevice);
  DIRECTED(cuMemcpyAtoD_v2, _ptds, kDeviceToDevice);
  DIRECTED(cuMemcpyAtoA_v2, _ptds, kDeviceToDevice);
  DIRECTED(cuMemcpyPeer, _ptds, kPeer);
  DIRECTED(cuMemcpyPeerAsync, _ptsz, kPeer);
  SHAPED(cuMemcpy, _ptds, Unified);
  SHAPED(cuMemcpyAsync, _ptsz, Unified);
  SHAPED(cuMemcpy2D_v2, _ptds, Pitched);
  SHAPED(cuMemcpy2DUnaligned_v2, _ptds, Pitched);
  SHAPED(cuMemcpy2DAsync_v2, _ptsz, Pitched);
  SHAPED(cuMemcpy3D_v2, _ptds, Pitched);
  SHAPED(cuMemcpy3DAsync_v2, _ptsz, Pitched);
  SHAPED(cuMemcpy3DPeer, _ptds, Pitched);
  SHAPED(cuMemcpy3DPeerAsync, _ptsz, Pitched);
  SHAPED(cuMemcpyBatchAsync, _ptsz, Batch);
  SHAPED(cuMemcpyBatchAsync_v2, _ptsz, Batch);

  CALLS(cuStreamSynchronize, _ptsz, Watch{OnSync<TransferEvent::kStream>, Watch::kSync});
  CALLS(cuCtxSynchronize, _v2, Watch{OnSync<TransferEvent::kDevice>, Watch::kSync});
  CALL(cuEventSynchronize, Watch{OnSync<TransferEvent::kEvent>, Watch::kSync});
  CALLS(cuStreamBeginCapture, _ptsz, Watch{OnBeginCapture});
  CALLS(cuStreamBeginCapture_v2, _ptsz, Watch{OnBeginCapture});
  CALLS(cuStreamBeginCaptureToGraph, _ptsz, Watch{OnBeginCapture});
  CALLS(cuStreamEndCapture, _ptsz, Watch{OnEndCapture});

  constexpr Watch kRecord{OnRecord, Watch::kAtEntry, CallGroup::kOrdering};
  CALLS(cuEventRecord, _ptsz, kRecord);
  CALLS(cuEventRecordWithFlags, _ptsz, kRecord);
  CALLS(cuStreamWaitEvent, _ptsz, Watch{OnStreamWait, Watch::kAtEntry, CallGroup::kOrdering});

  constexpr Watch kLaunch{OnLaunch, Watch::kAtEntry, CallGroup::kLaunches};
  CALLS(cuLaunchKernel, _ptsz, kLaunch);
  CALLS(cuLaunchKernelEx, _ptsz, kLaunch);
  CALLS(cuLaunchCooperativeKernel, _ptsz, kLaunch);
  CALLS(cuGraphLaunch, _ptsz, kLaunch);
  CALLS(cuMemsetD8_v2, _ptds, kLaunch);
  CALLS(cuMemsetD8Async, _ptsz, kLaunch);
  CALLS(cuMemsetD16_v2, _ptds, kLaunch);
  CALLS(cuMemsetD16Async, _ptsz, kLaunch);
  CALLS(cuMemsetD32_v2, _ptds, kLaunch);
  CALLS(cuMemsetD32Async, _ptsz, kLaunch);
  CALLS(cuMemsetD2D8_v2, _ptds, kLaunch);
  CALLS(cuMemsetD2D8Async, _ptsz, kLaunch);
  CALLS(cuMemsetD2D16_v2, _ptds, kLaunch);
  CALLS(cuMemsetD2D16Async, _ptsz, kLaunch);
  CALLS(cuMemsetD2D32_v2, _ptds, kLaunch);
  CALLS(cuMemsetD2D32Async, _ptsz, kLaunch);
  return table;
}();

void NoteBeginning(const CUpti_CallbackData& call) { *call.correlationData = QuickClock::Read(); }

[[gnu::hot, gnu::noinline]] void OnWatchedCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                                               const DriverListener& listener) {
  if (id >= kWatches.size() || kWatches[id].handle == nullptr) return;
  const Watch& watch = kWatches[id];
  const bool entering = call.callbackSite == CUPTI_API_ENTER;
  try {
    if (entering != (watch.role == Watch::kAtExit)) {
      watch.handle(call, listener);
    } else if (entering) {
      NoteBeginning(call);
    } else if (watch.role == Watch::kSync) {
      listener.sync_end(QuickClock::NowNs());
    }
  } catch (const std::bad_alloc&) {
    // An exception must not unwind through the driver.
  }
}

}  // namespace

std::vector<CUpti_CallbackId> DriverCallsOf(CallGroup group) {
  std::vector<CUpti_CallbackId> ids;
  for (CUpti_CallbackId id = 0; id < kWatches.size(); ++id) {
    if (kWatches[id].handle != nullptr && kWatches[id].group == group) ids.push_back(id);
  }
  return ids;
}

// While a download into pinned memory is in flight, as for .item(), the host waits anyway. Only
// its two ends delay the program, so they touch as little code as can be.
[[gnu::hot]] void OnDriverCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                               const DriverListener& listener) {
  if (call.callbackSite == CUPTI_API_ENTER) {
    if (id == CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2) [[likely]]
      return NoteBeginning(call);
  } else if (id == CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize) [[likely]] {
    return listener.sync_end(QuickClock::NowNs());
  }
  OnWatchedCall(id, call, listener);
}

}  // namespace devguard
