// The calls that devguard itself makes to the CUDA driver. Any thread.
#ifndef DEVGUARD_GUARD_DRIVER_DRIVER_H_
#define DEVGUARD_GUARD_DRIVER_DRIVER_H_

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "guard/abi/events.h"
#include "guard/base/uncounted.h"

namespace devguard {

// clang-format off
#define DEVGUARD_DRIVER_FUNCTIONS(ROW) \
  ROW(CtxGetCurrent) \
  ROW(CtxGetDevice) \
  ROW(CtxPushCurrent_v2) \
  ROW(CtxPopCurrent_v2) \
  ROW(CtxSynchronize) \
  ROW(DeviceGetAttribute) \
  ROW(DevicePrimaryCtxRetain) \
  ROW(EventCreate) \
  ROW(EventDestroy_v2) \
  ROW(EventQuery) \
  ROW(EventRecord) \
  ROW(FuncGetParamInfo) \
  ROW(KernelGetFunction) \
  ROW(KernelGetParamInfo) \
  ROW(LaunchKernel) \
  ROW(LibraryGetKernel) \
  ROW(LibraryLoadData) \
  ROW(MemHostAlloc) \
  ROW(MemHostRegister_v2) \
  ROW(MemHostUnregister) \
  ROW(StreamGetCtx) \
  ROW(StreamGetFlags) \
  ROW(StreamIsCapturing) \
  ROW(StreamQuery) \
  ROW(ThreadExchangeStreamCaptureMode)
// clang-format on

// A function that has not been found fails.
struct Driver {
  template <typename... Arguments>
  static CUresult Missing(Arguments... /*arguments*/) {
    return CUDA_ERROR_NOT_FOUND;
  }

#define DEVGUARD_POINTER(name) decltype(&cu##name) name = Missing;
  DEVGUARD_DRIVER_FUNCTIONS(DEVGUARD_POINTER)
#undef DEVGUARD_POINTER
};
inline constinit Driver driver;

// Fills the table, if the program has loaded the driver. The functions below do that themselves.
void LoadDriver();

inline constexpr int kMaxGpus = 64;

CUcontext PrimaryContext(int gpu);  // Null if there is none.
// The one in which torch's operators for this GPU run on this thread.
CUcontext ContextFor(int gpu);

class InContext {
 public:
  explicit InContext(CUcontext context);
  explicit InContext(int gpu) : InContext(ContextFor(gpu)) {}
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

 private:
  bool pushed_ = false;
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

// For a stream that was made unseen. Nothing if it cannot be asked, as during a capture.
std::optional<Fence> AskAboutStream(uintptr_t handle);

// Has the host wait for all that the stream has been given. Returns false if that has not ended in
// time. A wait on the GPU could not be called off, and might never end.
bool AwaitStream(const Fence& stream, std::chrono::microseconds limit);

// Visits the first word of each argument that is large enough to start with a pointer. Visits none
// if the driver is older than CUDA 12.4.
void ForEachKernelArgument(CUfunction kernel, void* const* arguments, void* const* extra,
                           absl::FunctionRef<void(uintptr_t)> visit);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_DRIVER_DRIVER_H_
