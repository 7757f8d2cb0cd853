// Turns CUDA driver callbacks into events. The runtime API, and so torch, CuPy and JAX, all end
// in these calls.
#ifndef DEVGUARD_CUPTI_HOOKS_DRIVER_CALLS_H_
#define DEVGUARD_CUPTI_HOOKS_DRIVER_CALLS_H_

#include <cupti_callbacks.h>

#include <vector>

#include "guard/abi/events.h"

namespace devguard {

struct KernelLaunch {
  CUfunction kernel;
  const char* symbol;
  Fence stream;
  void** arguments;
  void** extra;
};

// Called as an EventSink is.
struct DriverListener : EventSink {
  void (*sync_end)(int64_t now_ns);  // Must not throw.
  void (*launch)(uint32_t correlation);
  void (*before_kernel)(const KernelLaunch& launch);
  void (*after_kernel)();
  void (*captured_copy)(bool leaves_gpu);
  void (*lost_order)();               // The program orders its work in a way that is not modelled.
  void (*failed)(const char* cause);  // Must not throw.
  void (*source_changed)();           // During this thread's call. Must not throw.
  void (*capture_refused)(CaptureRefusal refusal);  // Must not throw.
};

enum class CallGroup : uint8_t { kTransfers, kLaunches };

std::vector<CUpti_CallbackId> DriverCallsOf(CallGroup group);

// Takes both the entry and the exit of a call. Does not throw.
void OnDriverCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                  const DriverListener& listener);

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_DRIVER_CALLS_H_
