// CUDA's rules for capturing a graph: which streams and events belong to a capture, and which
// calls end it. The words of the errors are those of an H100. Thread-safe.
#ifndef DEVGUARD_GUARD_SIMULATOR_CAPTURES_H_
#define DEVGUARD_GUARD_SIMULATOR_CAPTURES_H_

#include <c10/core/Stream.h>

#include <atomic>
#include <memory>

#include "guard/abi/events.h"

namespace devguard::simulator {

class Recording;

// Which threads may not make a call that could wait for the GPU.
enum class CaptureMode : uint8_t { kGlobal, kThreadLocal, kRelaxed };

// These two take the current stream, and throw as torch does. `pool` is not 0.
void BeginCapture(std::shared_ptr<Recording> recording, uint64_t pool, CaptureMode mode);
void EndCapture(const Recording& recording);

inline std::atomic<int> open_captures = 0;

// For work that the GPU's current stream is about to be given. Null unless that is being captured.
std::shared_ptr<Recording> RecordingOfNewWork(c10::Device device);
bool IsCapturing(c10::Device device);
uint64_t PrivatePoolOf(c10::Device device);  // 0 outside a capture.

// All of these throw if a capture forbids the call.
void CheckStreamCall(const c10::Stream& stream, CaptureRefusal call);
void CheckEventCall(const void* event, CaptureRefusal call);
void CheckDeviceWait();
void CheckNewMemory();  // For cudaMalloc or cudaHostAlloc.
void FollowRecord(const c10::Stream& stream, const void* event);
void FollowWait(const void* event, const c10::Stream& stream);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_CAPTURES_H_
