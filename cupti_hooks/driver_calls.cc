#include "cupti_hooks/driver_calls.h"

#include <cupti.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <optional>

#include "absl/container/inlined_vector.h"

namespace devguard {
namespace {

using Kind = TransferKind;

struct Copy {
  std::optional<Kind> kind;  // Absent between two host buffers.
  size_t bytes = 0;
};
using Copies = absl::InlinedVector<Copy, 1>;

// A copy made while this thread captures a graph moves nothing yet.
thread_local int open_captures = 0;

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

// The per-thread-stream variants of a call have the same parameters.
template <typename Params, Kind kKind>
Copies Directed(const void* params) {
  return {{kKind, static_cast<const Params*>(params)->ByteCount}};
}

template <typename Params>
Copies Unified(const void* params) {
  const auto& copy = *static_cast<const Params*>(params);
  return {{Direction(OnHost(copy.src), OnHost(copy.dst)), copy.ByteCount}};
}

template <typename Params>
Copies Pitched(const void* params) {
  const auto& copy = *static_cast<const Params*>(params)->pCopy;
  size_t bytes = copy.WidthInBytes * copy.Height;
  if constexpr (requires { copy.Depth; }) bytes *= copy.Depth;
  if constexpr (requires { copy.srcContext; }) return {{Kind::kPeer, bytes}};
  return {{Direction(OnHost(copy.srcMemoryType, copy.srcDevice),
                     OnHost(copy.dstMemoryType, copy.dstDevice)),
           bytes}};
}

template <typename Params>
Copies Batch(const void* params) {
  const auto& batch = *static_cast<const Params*>(params);
  Copies copies;
  for (size_t i = 0; i < batch.count; ++i) {
    copies.push_back({Direction(OnHost(batch.srcs[i]), OnHost(batch.dsts[i])), batch.sizes[i]});
  }
  return copies;
}

Copies Sync(const void* /*params*/) { return {}; }

Copies BeginCapture(const void* /*params*/) {
  ++open_captures;
  return {};
}

Copies EndCapture(const void* /*params*/) {
  if (open_captures > 0) --open_captures;
  return {};
}

using Reader = Copies (*)(const void* params);
using ReaderTable = std::array<Reader, CUPTI_DRIVER_TRACE_CBID_SIZE>;

#define CALL(name, ...) table[CUPTI_DRIVER_TRACE_CBID_##name] = __VA_ARGS__
#define CALLS(name, suffix, ...) CALL(name, CALL(name##suffix, __VA_ARGS__))
#define DIRECTED(name, suffix, kind) CALLS(name, suffix, Directed<name##_params, Kind::kind>)
#define SHAPED(name, suffix, reader) CALLS(name, suffix, reader<name##_params>)

constexpr ReaderTable kReaders = [] {
  ReaderTable table{};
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
  CALLS(cuStreamSynchronize, _ptsz, Sync);
  CALLS(cuCtxSynchronize, _v2, Sync);
  CALL(cuEventSynchronize, Sync);
  CALLS(cuStreamBeginCapture, _ptsz, BeginCapture);
  CALLS(cuStreamBeginCapture_v2, _ptsz, BeginCapture);
  CALLS(cuStreamBeginCaptureToGraph, _ptsz, BeginCapture);
  CALLS(cuStreamEndCapture, _ptsz, EndCapture);
  return table;
}();

int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The bookkeeping comes before the wait, where the GPU's own work hides it.
void OnSync(const CUpti_CallbackData& call, const TransferListener& listener) {
  static thread_local BlockedTime* blocked = nullptr;
  if (call.callbackSite == CUPTI_API_ENTER) {
    blocked = listener.record({Kind::kSync, 0, 0});
    *call.correlationData = NowNs();
  } else if (BlockedTime* total = std::exchange(blocked, nullptr)) {
    total->fetch_add(NowNs() - static_cast<int64_t>(*call.correlationData),
                     std::memory_order_relaxed);
  }
}

}  // namespace

std::vector<CUpti_CallbackId> WatchedDriverCalls() {
  std::vector<CUpti_CallbackId> ids;
  for (CUpti_CallbackId id = 0; id < kReaders.size(); ++id) {
    if (kReaders[id] != nullptr) ids.push_back(id);
  }
  return ids;
}

void OnDriverCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                  const TransferListener& listener) {
  const Reader read = id < kReaders.size() ? kReaders[id] : nullptr;
  if (read == nullptr) return;
  if (read == Sync) return OnSync(call, listener);
  if (call.callbackSite == CUPTI_API_ENTER) {
    *call.correlationData = NowNs();
    return;
  }
  // A capture is over even if ending it reports an error.
  if (*static_cast<const CUresult*>(call.functionReturnValue) != CUDA_SUCCESS && read != EndCapture)
    return;
  int64_t blocked_ns = NowNs() - static_cast<int64_t>(*call.correlationData);
  for (const Copy& copy : read(call.functionParams)) {
    if (!copy.kind || copy.bytes == 0) continue;
    if (open_captures > 0) {
      listener.note_gap("copies inside CUDA graphs are not counted");
      continue;
    }
    // A batch blocks once.
    listener.record({*copy.kind, static_cast<int64_t>(copy.bytes), std::exchange(blocked_ns, 0)});
  }
}

}  // namespace devguard
