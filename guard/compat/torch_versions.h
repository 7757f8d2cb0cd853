// Every test of torch's version in C++. _devguard/torch_versions.py has those in Python.
#ifndef DEVGUARD_GUARD_COMPAT_TORCH_VERSIONS_H_
#define DEVGUARD_GUARD_COMPAT_TORCH_VERSIONS_H_

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StorageImpl.h>
#include <torch/csrc/api/include/torch/version.h>

#include <vector>

#define DEVGUARD_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace devguard::compat {

// Whether one of the storage's owners is a Python wrapper that only torch keeps alive. Before 2.10
// such a wrapper gives up its reference.
inline bool IdleWrapperOwns([[maybe_unused]] c10::StorageImpl& storage) {
#if DEVGUARD_TORCH_SINCE(10)
  return storage.pyobj_slot()->has_unique_reference();
#else
  return false;
#endif
}

// Whether the storage's destructor, which the last weak reference runs, may have a Python object to
// free. That is so before 2.10, if there has ever been one.
inline bool MayOutliveInPython([[maybe_unused]] c10::StorageImpl& storage) {
#if DEVGUARD_TORCH_SINCE(10)
  return false;
#else
  return storage.pyobj_slot()->_unchecked_untagged_pyobj() != nullptr;
#endif
}

// Before 2.9 the figures are only in libc10_cuda, which a CPU build lacks.
inline constexpr bool kHasAllocatorStats = DEVGUARD_TORCH_SINCE(9);

// Zeros unless the allocator is torch's own for CUDA.
inline c10::CachingDeviceAllocator::DeviceStats AllocatorStats(
    [[maybe_unused]] c10::DeviceIndex gpu) {
#if DEVGUARD_TORCH_SINCE(9)
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(c10::kCUDA));
  if (allocator != nullptr && allocator->initialized()) return allocator->getDeviceStats(gpu);
#endif
  return {};
}

// Before 2.10 Python cannot see what a SavedVariable holds without unpacking it, which may run
// hooks or throw. The tensor is its first member in all of those releases.
inline constexpr bool kPythonSeesSavedData = DEVGUARD_TORCH_SINCE(10);
inline void* SavedData(void* saved_variable) {
  return static_cast<at::Tensor*>(saved_variable)->unsafeGetTensorImpl();
}

// On the way out of any boxed fallback, their out= forms return the input in place of the result.
inline std::vector<const char*> MisboxedOperators() {
  if (DEVGUARD_TORCH_SINCE(7)) return {};
  return {"aten::_conv_depthwise2d", "aten::fft_hfft2", "aten::fft_hfftn", "aten::fft_ihfft2",
          "aten::fft_ihfftn"};
}

// Whether a capture refuses any copy from or to pageable memory, also a non-blocking one.
inline constexpr bool kCaptureNeedsPinnedMemory = DEVGUARD_TORCH_SINCE(11);

// Hooks that tell torch that CUDA is there.
struct AvailableCudaHooks : at::CUDAHooksInterface {
  bool hasCUDA() const override { return true; }
#if DEVGUARD_TORCH_SINCE(7)
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
#endif
};

}  // namespace devguard::compat

#undef DEVGUARD_TORCH_SINCE

#endif  // DEVGUARD_GUARD_COMPAT_TORCH_VERSIONS_H_
