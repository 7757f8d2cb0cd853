#include "cupti_hooks/driver_calls.h"

#include <cupti.h>

#include <algorithm>
#include <array>
#include <exception>

#include "cupti_hooks/copy_shapes.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/base/clock.h"
#include "guard/transfers/step_counter.h"
#include "guard/transfers/wait.h"

namespace devguard {
namespace {

using ApiCall = CUpti_CallbackData;
using copy_shapes::Copies;

template <typename Params>
const Params& ParamsOf(const ApiCall& call) {
  return *static_cast<const Params*>(call.functionParams);
}

uintptr_t Number(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }

uintptr_t FirstParameter(const ApiCall& call) { return ParamsOf<uintptr_t>(call); }

[[gnu::always_inline]] inline Fence StreamOf(uintptr_t handle, const ApiCall& call) {
  return DriverObjects::Get().StreamFence(handle, Number(call.context));
}

Fence EventOf(uintptr_t handle) { return {Fence::kEvent, handle}; }

bool Succeeded(const ApiCall& call) {
  return *static_cast<const CUresult*>(call.functionReturnValue) == CUDA_SUCCESS;
}

[[gnu::hot]] void ReportCopies(const Copies& copies, const Fence& stream, TransferEvent::Call how,
                               const ApiCall& call, const DriverListener& listener) {
  if (DriverObjects::Get().IsCaptured(stream.handle)) [[unlikely]] {
    return listener.captured_copy(std::ranges::any_of(copies, [](const copy_shapes::Copy& copy) {
      return copy.kind != TransferKind::kDeviceToDevice;
    }));
  }
  const auto begin_ns = QuickClock::ToNs(*call.correlationData);
  int64_t blocked_ns = QuickClock::NowNs() - begin_ns;
  for (const copy_shapes::Copy& copy : copies) {
    const bool on_host = copy.kind == TransferKind::kSync;
    if (copy.bytes == 0 || (on_host && how == TransferEvent::kBatch)) continue;
    // A batch of copies blocks the host once, not once for each copy.
    listener.transfer({.kind = copy.kind,
                       .bytes = on_host ? 0 : static_cast<int64_t>(copy.bytes),
                       .fence = stream,
                       .memory = on_host ? Memory::kDevice : copy.memory,
                       .host = copy.host,
                       .call = how,
                       .incidental = on_host,
                       .begin_ns = begin_ns,
                       .blocked_ns = on_host ? 0 : std::exchange(blocked_ns, 0),
                       .correlation = call.correlationId});
    if (on_host) listener.sync_end(begin_ns + blocked_ns);
  }
}

template <typename Params, Copies (*kRead)(const Params&), TransferEvent::Call kHow>
void OnCopy(const ApiCall& call, const DriverListener& listener) {
  if (!Succeeded(call)) return;
  const auto& params = ParamsOf<Params>(call);
  uintptr_t stream = 0;
  if constexpr (requires { params.hStream; }) stream = Number(params.hStream);
  ReportCopies(kRead(params), StreamOf(stream, call), kHow, call, listener);
}

// The copy of .item(). Unlike the other copy calls, it lies with the code that runs around it.
[[gnu::hot, gnu::flatten]] void OnAsyncDownload(const ApiCall& call,
                                                const DriverListener& listener) {
  using Params = cuMemcpyDtoHAsync_v2_params;
  OnCopy<Params, copy_shapes::Directed<Params>, TransferEvent::kAsync>(call, listener);
}

// A sync is booked before it waits. The GPU is still busy then, so the booking delays nothing.
[[gnu::always_inline]] inline void ReportSync(const DriverListener& listener, const Fence& fence,
                                              TransferEvent::Awaits awaits, bool incidental,
                                              uint64_t* short_end = nullptr) {
  listener.transfer({.kind = TransferKind::kSync,
                     .fence = fence,
                     .awaits = awaits,
                     .incidental = incidental,
                     .begin_ns = QuickClock::NowNs(),
                     .short_end = short_end});
}

[[gnu::hot]] void OnStreamSync(const ApiCall& call, const DriverListener& listener) {
  *call.correlationData = 0;
  ReportSync(listener, StreamOf(FirstParameter(call), call), TransferEvent::kFence, false,
             call.correlationData);
}

// The replays of a graph are not followed, so an external event may stand for any earlier work.
void LoseOrderIfExternal(uintptr_t event, const DriverListener& listener) {
  if (DriverObjects::Get().IsExternalEvent(event)) listener.lost_order();
}

void OnEventSync(const ApiCall& call, const DriverListener& listener) {
  ReportSync(listener, EventOf(FirstParameter(call)), TransferEvent::kFence, false);
  LoseOrderIfExternal(FirstParameter(call), listener);
}

template <bool kNamesContext>
void OnDeviceSync(const ApiCall& call, const DriverListener& listener) {
  const uintptr_t named = kNamesContext ? FirstParameter(call) : 0;
  ReportSync(listener, {.device = named != 0 ? named : Number(call.context)},
             TransferEvent::kDevice, false);
}

void OnHiddenDeviceSync(const ApiCall& call, const DriverListener& listener) {
  ReportSync(listener, {.device = Number(call.context)}, TransferEvent::kDevice, true);
}

// Freeing null is how libraries start CUDA, and waits for nothing. The memory may be any device's.
void OnFree(const ApiCall& call, const DriverListener& listener) {
  if (FirstParameter(call) == 0) return;
  DriverObjects::Get().RemoveMemory(FirstParameter(call));
  ReportSync(listener, {.device = Fence::kAnyDevice}, TransferEvent::kDevice, true);
}

// A memset that is not Async still only waits if the host can see the memory.
void OnMemset(const ApiCall& call, const DriverListener& listener) {
  listener.launch(call.correlationId);
  Memory memory = DriverObjects::Get().HostMemoryAt(FirstParameter(call));
  // It cannot set pageable memory, so what the host can read was pinned unseen.
  if (memory == Memory::kUnknownHost) memory = DriverObjects::Get().MemoryAt(FirstParameter(call));
  if (memory != Memory::kDevice && memory != Memory::kPageable)
    ReportSync(listener, StreamOf(0, call), TransferEvent::kFence, true);
}

// The allocators' parameters all begin with where the address goes, and the size.
template <Memory kMemory>
void OnAllocate(const ApiCall& call, const DriverListener& /*listener*/) {
  const auto& params = ParamsOf<cuMemAllocHost_v2_params>(call);
  if (Succeeded(call)) DriverObjects::Get().AddMemory(Number(*params.pp), params.bytesize, kMemory);
}

void OnRegister(const ApiCall& call, const DriverListener& /*listener*/) {
  const auto& params = ParamsOf<cuMemHostRegister_v2_params>(call);
  if (Succeeded(call))
    DriverObjects::Get().AddMemory(Number(params.p), params.bytesize, Memory::kPinned);
}

void OnCreateStream(const ApiCall& call, const DriverListener& /*listener*/) {
  const auto& params = ParamsOf<cuStreamCreate_params>(call);
  if (!Succeeded(call)) return;
  DriverObjects::Get().AddStream(
      Number(*params.phStream), (params.Flags & CU_STREAM_NON_BLOCKING) != 0, Number(call.context));
}

void OnBeginCapture(const ApiCall& call, const DriverListener& /*listener*/) {
  if (Succeeded(call))
    DriverObjects::Get().BeginCapture(StreamOf(FirstParameter(call), call).handle);
}

// A capture is over even if ending it reports an error.
void OnEndCapture(const ApiCall& call, const DriverListener& /*listener*/) {
  DriverObjects::Get().EndCapture(StreamOf(FirstParameter(call), call).handle);
}

void ReportOrder(const Fence& from, const Fence& to, const DriverListener& listener) {
  if (!DriverObjects::Get().SpreadCapture(from, to)) listener.order(from, to);
}

void OnRecord(const ApiCall& call, const DriverListener& listener) {
  const auto& record = ParamsOf<cuEventRecord_params>(call);
  ReportOrder(StreamOf(Number(record.hStream), call), EventOf(Number(record.hEvent)), listener);
  LoseOrderIfExternal(Number(record.hEvent), listener);
}

void OnRecordWithFlags(const ApiCall& call, const DriverListener& listener) {
  const auto& record = ParamsOf<cuEventRecordWithFlags_params>(call);
  if ((record.flags & CU_EVENT_RECORD_EXTERNAL) != 0)
    DriverObjects::Get().AddExternalEvent(Number(record.hEvent));
  OnRecord(call, listener);
}

void OnStreamWait(const ApiCall& call, const DriverListener& listener) {
  const auto& wait = ParamsOf<cuStreamWaitEvent_params>(call);
  if ((wait.Flags & CU_EVENT_WAIT_EXTERNAL) != 0)
    DriverObjects::Get().AddExternalEvent(Number(wait.hEvent));
  ReportOrder(EventOf(Number(wait.hEvent)), StreamOf(Number(wait.hStream), call), listener);
  LoseOrderIfExternal(Number(wait.hEvent), listener);
}

void OnEventReached(const ApiCall& call, const DriverListener& listener) {
  if (!Succeeded(call)) return;
  listener.reached(EventOf(FirstParameter(call)));
  LoseOrderIfExternal(FirstParameter(call), listener);
}

void OnStreamReached(const ApiCall& call, const DriverListener& listener) {
  if (Succeeded(call)) listener.reached(StreamOf(FirstParameter(call), call));
}

// The callback may run, and let the host go on, before the call that queues it has returned.
void OnStreamSignals(const ApiCall& call, const DriverListener& listener) {
  listener.reached(StreamOf(FirstParameter(call), call));
}

void OnUnmodelledOrder(const ApiCall& /*call*/, const DriverListener& listener) {
  listener.lost_order();
}

void OnLaunch(const ApiCall& call, const DriverListener& listener) {
  listener.launch(call.correlationId);
}

template <typename Params>
void OnKernel(const ApiCall& call, const DriverListener& listener) {
  if (call.callbackSite == CUPTI_API_EXIT) return listener.after_kernel();
  listener.launch(call.correlationId);
  const auto& params = ParamsOf<Params>(call);
  KernelLaunch launch{params.f, call.symbolName, {}, params.kernelParams};
  if constexpr (requires { params.extra; }) launch.extra = params.extra;
  if constexpr (requires { params.hStream; }) {
    launch.stream = StreamOf(Number(params.hStream), call);
  } else {
    launch.stream = StreamOf(Number(params.config->hStream), call);
  }
  listener.before_kernel(launch);
}

struct Watch {
  enum Role : uint8_t { kAtEntry, kAtExit, kAtBoth, kSync };  // A sync is handled at its entry.

  void (*handle)(const CUpti_CallbackData& call, const DriverListener& listener) = nullptr;
  Role role = kAtExit;
  CallGroup group = CallGroup::kTransfers;
};
using WatchTable = std::array<Watch, CUPTI_DRIVER_TRACE_CBID_SIZE>;

#define CALL(name, ...) table[CUPTI_DRIVER_TRACE_CBID_##name] = __VA_ARGS__
#define CALLS(name, suffix, ...) CALL(name, CALL(name##suffix, __VA_ARGS__))
#define COPY(name, suffix, shape, how) \
  CALLS(name, suffix,                  \
        Watch{OnCopy<name##_params, copy_shapes::shape<name##_params>, TransferEvent::how>})

// The calls without _v2 that take 32-bit addresses are left out: no 64-bit program can use them.
constexpr void WatchCopies(WatchTable& table) {
  COPY(cuMemcpyHtoD_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyHtoA_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyDtoH_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyAtoH_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyDtoD_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyDtoA_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyAtoD_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyAtoA_v2, _ptds, Directed, kSynchronous);
  COPY(cuMemcpyPeer, _ptds, Directed, kSynchronous);
  COPY(cuMemcpy, _ptds, Unified, kSynchronous);
  COPY(cuMemcpy2D_v2, _ptds, Pitched, kSynchronous);
  COPY(cuMemcpy2DUnaligned_v2, _ptds, Pitched, kSynchronous);
  COPY(cuMemcpy3D_v2, _ptds, Pitched, kSynchronous);
  COPY(cuMemcpy3DPeer, _ptds, Pitched, kSynchronous);

  COPY(cuMemcpyHtoDAsync_v2, _ptsz, Directed, kAsync);
  COPY(cuMemcpyHtoAAsync_v2, _ptsz, Directed, kAsync);
  CALLS(cuMemcpyDtoHAsync_v2, _ptsz, Watch{OnAsyncDownload});
  COPY(cuMemcpyAtoHAsync_v2, _ptsz, Directed, kAsync);
  COPY(cuMemcpyDtoDAsync_v2, _ptsz, Directed, kAsync);
  COPY(cuMemcpyPeerAsync, _ptsz, Directed, kAsync);
  COPY(cuMemcpyAsync, _ptsz, Unified, kAsync);
  COPY(cuMemcpy2DAsync_v2, _ptsz, Pitched, kAsync);
  COPY(cuMemcpy3DAsync_v2, _ptsz, Pitched, kAsync);
  COPY(cuMemcpy3DPeerAsync, _ptsz, Pitched, kAsync);
  COPY(cuMemPrefetchAsync, _ptsz, Prefetch, kAsync);
  COPY(cuMemPrefetchAsync_v2, _ptsz, Prefetch, kAsync);

  COPY(cuMemcpyBatchAsync, _ptsz, Batch, kBatch);
  COPY(cuMemcpyBatchAsync_v2, _ptsz, Batch, kBatch);
  COPY(cuMemcpy3DBatchAsync, _ptsz, Boxes, kBatch);
  COPY(cuMemcpy3DBatchAsync_v2, _ptsz, Boxes, kBatch);
  COPY(cuMemPrefetchBatchAsync, _ptsz, Prefetch, kBatch);
#if CUDA_VERSION >= 13020
  COPY(cuMemcpyWithAttributesAsync, _ptsz, Unified, kBatch);
  COPY(cuMemcpy3DWithAttributesAsync, _ptsz, Boxes, kBatch);
#endif
}

constexpr void WatchSyncs(WatchTable& table) {
  CALLS(cuStreamSynchronize, _ptsz, Watch{OnStreamSync, Watch::kSync});
  CALL(cuEventSynchronize, Watch{OnEventSync, Watch::kSync});
  CALL(cuCtxSynchronize, Watch{OnDeviceSync<false>, Watch::kSync});
  CALL(cuCtxSynchronize_v2, Watch{OnDeviceSync<true>, Watch::kSync});
  CALL(cuCtxSetLimit, Watch{OnHiddenDeviceSync, Watch::kSync});

  constexpr Watch kFree{OnFree, Watch::kSync};
  CALL(cuMemFree_v2, kFree);
  CALL(cuMemFreeHost, kFree);
  CALL(cuMemHostUnregister, kFree);
  CALL(cuArrayDestroy, kFree);
  CALL(cuMipmappedArrayDestroy, kFree);

  constexpr Watch kMemset{OnMemset, Watch::kSync};
  CALLS(cuMemsetD8_v2, _ptds, kMemset);
  CALLS(cuMemsetD16_v2, _ptds, kMemset);
  CALLS(cuMemsetD32_v2, _ptds, kMemset);
  CALLS(cuMemsetD2D8_v2, _ptds, kMemset);
  CALLS(cuMemsetD2D16_v2, _ptds, kMemset);
  CALLS(cuMemsetD2D32_v2, _ptds, kMemset);
}

constexpr void WatchObjects(WatchTable& table) {
  CALL(cuMemHostAlloc, Watch{OnAllocate<Memory::kPinned>});
  CALL(cuMemAllocHost_v2, Watch{OnAllocate<Memory::kPinned>});
  CALL(cuMemAllocManaged, Watch{OnAllocate<Memory::kManaged>});
  CALLS(cuMemHostRegister, _v2, Watch{OnRegister});
  CALLS(cuStreamCreate, WithPriority, Watch{OnCreateStream});
  CALLS(cuStreamBeginCapture, _ptsz, Watch{OnBeginCapture});
  CALLS(cuStreamBeginCapture_v2, _ptsz, Watch{OnBeginCapture});
  CALLS(cuStreamBeginCaptureToGraph, _ptsz, Watch{OnBeginCapture});
  CALLS(cuStreamEndCapture, _ptsz, Watch{OnEndCapture});
}

constexpr void WatchOrder(WatchTable& table) {
  CALLS(cuEventRecord, _ptsz, Watch{OnRecord, Watch::kAtEntry});
  CALLS(cuEventRecordWithFlags, _ptsz, Watch{OnRecordWithFlags, Watch::kAtEntry});
  CALLS(cuStreamWaitEvent, _ptsz, Watch{OnStreamWait, Watch::kAtEntry});
  CALL(cuEventQuery, Watch{OnEventReached, Watch::kAtExit});
  CALLS(cuStreamQuery, _ptsz, Watch{OnStreamReached, Watch::kAtExit});

  constexpr Watch kSignal{OnStreamSignals, Watch::kAtEntry};
  CALLS(cuLaunchHostFunc, _ptsz, kSignal);
#if CUDA_VERSION >= 13020
  CALLS(cuLaunchHostFunc_v2, _ptsz, kSignal);
#endif
  CALL(cuStreamDestroy_v2, kSignal);  // Nothing can wait for it afterwards.
  CALLS(cuStreamAddCallback, _ptsz, kSignal);
  CALLS(cuStreamWriteValue32_v2, _ptsz, kSignal);
  CALLS(cuStreamWriteValue64_v2, _ptsz, kSignal);
  CALLS(cuStreamBatchMemOp_v2, _ptsz, kSignal);

  constexpr Watch kUnmodelled{OnUnmodelledOrder, Watch::kAtEntry};
  CALL(cuCtxRecordEvent, kUnmodelled);
  CALL(cuCtxWaitEvent, kUnmodelled);
  CALL(cuGreenCtxRecordEvent, kUnmodelled);
  CALL(cuGreenCtxWaitEvent, kUnmodelled);
}

constexpr void WatchLaunches(WatchTable& table) {
  constexpr Watch kLaunch{OnLaunch, Watch::kAtEntry, CallGroup::kLaunches};
#define KERNEL(name) \
  CALLS(name, _ptsz, Watch{OnKernel<name##_params>, Watch::kAtBoth, CallGroup::kLaunches})
  KERNEL(cuLaunchKernel);
  KERNEL(cuLaunchKernelEx);
  KERNEL(cuLaunchCooperativeKernel);
  CALLS(cuGraphLaunch, _ptsz, kLaunch);
  CALLS(cuMemsetD8Async, _ptsz, kLaunch);
  CALLS(cuMemsetD16Async, _ptsz, kLaunch);
  CALLS(cuMemsetD32Async, _ptsz, kLaunch);
  CALLS(cuMemsetD2D8Async, _ptsz, kLaunch);
  CALLS(cuMemsetD2D16Async, _ptsz, kLaunch);
  CALLS(cuMemsetD2D32Async, _ptsz, kLaunch);
}

constexpr WatchTable kWatches = [] {
  WatchTable table{};
  for (const auto watch : {WatchCopies, WatchSyncs, WatchObjects, WatchOrder, WatchLaunches})
    watch(table);
  return table;
}();

[[gnu::cold]] void ReportIfCaptureRefuses(CUpti_CallbackId id, const ApiCall& call,
                                          const DriverListener& listener) {
  switch (*static_cast<const CUresult*>(call.functionReturnValue)) {
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
      if (kWatches[id].role == Watch::kSync) return listener.capture_refused(CaptureRefusal::kWait);
      if (kWatches[id].handle == OnEventReached || kWatches[id].handle == OnStreamReached)
        return listener.capture_refused(CaptureRefusal::kQuery);
      if (kWatches[id].handle == OnAllocate<Memory::kPinned>)
        listener.capture_refused(CaptureRefusal::kAllocation);
      return;
    case CUDA_ERROR_CAPTURED_EVENT:
      return listener.capture_refused(CaptureRefusal::kCapturedEvent);
    case CUDA_ERROR_STREAM_CAPTURE_ISOLATION:
      return listener.capture_refused(CaptureRefusal::kOutsideWork);
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
      return listener.capture_refused(CaptureRefusal::kDefaultStream);
    default:
      return;
  }
}

void NoteBeginning(const CUpti_CallbackData& call) { *call.correlationData = QuickClock::Read(); }

[[gnu::hot, gnu::noinline]] void OnWatchedCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                                               const DriverListener& listener) {
  if (id >= kWatches.size() || kWatches[id].handle == nullptr) return;
  const Watch& watch = kWatches[id];
  const bool entering = call.callbackSite == CUPTI_API_ENTER;
  if (!entering && !Succeeded(call)) ReportIfCaptureRefuses(id, call, listener);
  try {
    if (watch.role == Watch::kAtBoth || entering != (watch.role == Watch::kAtExit)) {
      watch.handle(call, listener);
    } else if (entering) {
      NoteBeginning(call);
    } else if (watch.role == Watch::kSync) {
      const bool whole_device = id == CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize ||
                                id == CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize_v2;
      if (whole_device && Succeeded(call)) step_counter.OnCleanSync();
      listener.sync_end(QuickClock::NowNs());
    }
  } catch (const std::exception& failure) {
    listener.failed(failure.what());  // An exception must not unwind through the driver.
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

// While a download into pinned memory is in flight, as for .item(), the host waits anyway. So only
// the start and the end of that sequence delay the program, and both are kept short.
[[gnu::hot]] void OnDriverCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                               const DriverListener& listener) {
  if (call.callbackSite == CUPTI_API_ENTER) {
    if (id == CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2) [[likely]]
      return NoteBeginning(call);
  } else if (id == CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize) [[likely]] {
    if (!Succeeded(call)) [[unlikely]] {
      ReportIfCaptureRefuses(id, call, listener);
    } else if (FirstParameter(call) <= Number(CU_STREAM_PER_THREAD)) {
      step_counter.OnCleanSync();
    }
    const int64_t now_ns = QuickClock::NowNs();
    Wait* wait = Wait::FromWord(*call.correlationData);
    if (wait == nullptr || !wait->EndIfShort(now_ns)) listener.sync_end(now_ns);
    return;
  }
  OnWatchedCall(id, call, listener);
}

}  // namespace devguard
