// Which simulated stream is current, and where the simulator's events go.
#ifndef DEVGUARD_GUARD_SIMULATOR_STREAMS_H_
#define DEVGUARD_GUARD_SIMULATOR_STREAMS_H_

#include <c10/core/Stream.h>

#include <array>

#include "guard/abi/events.h"
#include "guard/simulator/ordinals.h"

namespace devguard::simulator {

inline SimulatorSink event_sink;

// The id of this thread's current stream. torch asks for any ordinal, without a check.
inline c10::StreamId& CurrentStreamId(c10::DeviceIndex gpu) {
  constinit thread_local std::array<c10::StreamId, UINT8_MAX + 1> ids{};
  return ids[static_cast<uint8_t>(gpu)];
}

inline c10::Stream MakeStream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, Resolve(device), id);
}

// torch makes every stream but the default one non-blocking.
inline Fence FenceOf(const c10::Stream& stream) {
  return {stream.id() == 0 ? Fence::kBlockingStream : Fence::kNonBlockingStream,
          static_cast<uintptr_t>(stream.id()), static_cast<uintptr_t>(stream.device_index()) + 1};
}

inline c10::Stream CurrentStream(c10::Device device) {
  return MakeStream(device, CurrentStreamId(Resolve(device).index()));
}

inline Fence CurrentFence(c10::Device device) { return FenceOf(CurrentStream(device)); }

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_STREAMS_H_
