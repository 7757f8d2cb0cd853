// Reads what is copied, and between which kinds of memory, from the parameters of each family of
// the driver's copy calls. The per-thread-stream variants of a call have the same parameters.
#ifndef DEVGUARD_CUPTI_HOOKS_COPY_SHAPES_H_
#define DEVGUARD_CUPTI_HOOKS_COPY_SHAPES_H_

#include <cupti.h>

#include "absl/container/inlined_vector.h"
#include "cupti_hooks/driver_objects.h"

namespace devguard::copy_shapes {

struct Copy {
  TransferKind kind;  // kSync stands for a copy between two host buffers, which only waits.
  size_t bytes = 0;
  Memory memory = Memory::kDevice;
  const void* host = nullptr;
};
using Copies = absl::InlinedVector<Copy, 1>;

inline Memory At(CUdeviceptr address) { return DriverObjects::Get().MemoryAt(address); }

// If a call passes managed memory as its host side, the driver waits as for pageable memory.
inline Memory AsHost(Memory memory) {
  return memory == Memory::kManaged ? Memory::kPageable : memory;
}

inline Memory At(CUmemorytype type, const void* host, CUdeviceptr address) {
  if (type == CU_MEMORYTYPE_UNIFIED) return At(address);
  if (type != CU_MEMORYTYPE_HOST) return Memory::kDevice;
  return AsHost(DriverObjects::Get().HostMemoryAt(reinterpret_cast<uintptr_t>(host)));
}

inline Memory At(const CUmemcpy3DOperand& operand) {
  return operand.type == CU_MEMCPY_OPERAND_TYPE_POINTER ? At(operand.op.ptr.ptr) : Memory::kDevice;
}

// Managed memory counts as the device's.
inline Copy Between(Memory from, Memory to, size_t bytes) {
  const auto on_host = [](Memory side) {
    return side != Memory::kDevice && side != Memory::kManaged;
  };
  if (on_host(from))
    return {on_host(to) ? TransferKind::kSync : TransferKind::kHostToDevice, bytes, from};
  if (on_host(to)) return {TransferKind::kDeviceToHost, bytes, to};
  return {TransferKind::kDeviceToDevice, bytes, from == Memory::kManaged ? from : to};
}

template <typename Params>
Copies Directed(const Params& copy) {
  const auto crossing = [&](TransferKind kind, const void* host) -> Copies {
    const Memory memory = DriverObjects::Get().HostMemoryAt(reinterpret_cast<uintptr_t>(host));
    return {{kind, copy.ByteCount, AsHost(memory), memory == Memory::kManaged ? nullptr : host}};
  };
  if constexpr (requires { copy.srcHost; }) {
    return crossing(TransferKind::kHostToDevice, copy.srcHost);
  } else if constexpr (requires { copy.dstHost; }) {
    return crossing(TransferKind::kDeviceToHost, copy.dstHost);
  } else if constexpr (requires { copy.srcContext; }) {
    return {{TransferKind::kPeer, copy.ByteCount}};
  } else {
    return {{TransferKind::kDeviceToDevice, copy.ByteCount}};
  }
}

template <typename Params>
Copies Unified(const Params& copy) {
  if constexpr (requires { copy.size; }) {
    return {Between(At(copy.src), At(copy.dst), copy.size)};
  } else {
    return {Between(At(copy.src), At(copy.dst), copy.ByteCount)};
  }
}

template <typename Params>
Copies Pitched(const Params& params) {
  const auto& copy = *params.pCopy;
  size_t bytes = copy.WidthInBytes * copy.Height;
  if constexpr (requires { copy.Depth; }) bytes *= copy.Depth;
  if constexpr (requires { copy.srcContext; }) return {{TransferKind::kPeer, bytes}};
  return {Between(At(copy.srcMemoryType, copy.srcHost, copy.srcDevice),
                  At(copy.dstMemoryType, copy.dstHost, copy.dstDevice), bytes)};
}

template <typename Params>
Copies Batch(const Params& batch) {
  Copies copies;
  for (size_t i = 0; i < batch.count; ++i)
    copies.push_back(Between(At(batch.srcs[i]), At(batch.dsts[i]), batch.sizes[i]));
  return copies;
}

// The width of a CUDA array is in elements of a size that the call does not give, so those count
// as one byte each.
inline Copy Box(const CUDA_MEMCPY3D_BATCH_OP& op) {
  return Between(At(op.src), At(op.dst), op.extent.width * op.extent.height * op.extent.depth);
}

template <typename Params>
Copies Boxes(const Params& batch) {
  if constexpr (requires { batch.op; }) {
    return {Box(*batch.op)};
  } else {
    Copies copies;
    for (size_t i = 0; i < batch.numOps; ++i) copies.push_back(Box(batch.opList[i]));
    return copies;
  }
}

// Pages that are already there do not move, so the size is an upper bound.
inline Copy Towards(bool gpu, size_t bytes) {
  return {gpu ? TransferKind::kHostToDevice : TransferKind::kDeviceToHost, bytes, Memory::kManaged};
}

template <typename Params>
Copies Prefetch(const Params& prefetch) {
  if constexpr (requires { prefetch.dstDevice; }) {
    return {Towards(prefetch.dstDevice != CU_DEVICE_CPU, prefetch.count)};
  } else if constexpr (requires { prefetch.location; }) {
    return {Towards(prefetch.location.type == CU_MEM_LOCATION_TYPE_DEVICE, prefetch.count)};
  } else {
    // Each location holds from its index up to the next one's.
    Copies copies;
    for (size_t i = 0, at = 0; i < prefetch.count; ++i) {
      while (at + 1 < prefetch.numPrefetchLocs && prefetch.prefetchLocIdxs[at + 1] <= i) ++at;
      copies.push_back(Towards(prefetch.prefetchLocs[at].type == CU_MEM_LOCATION_TYPE_DEVICE,
                               prefetch.sizes[i]));
    }
    return copies;
  }
}

}  // namespace devguard::copy_shapes

#endif  // DEVGUARD_CUPTI_HOOKS_COPY_SHAPES_H_
