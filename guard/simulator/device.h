// The simulated GPUs as torch's runtime sees them: current device, streams, events and hooks.
// Work runs when it is issued, so a stream is only a number and an event is always complete.
#ifndef DEVGUARD_GUARD_SIMULATOR_DEVICE_H_
#define DEVGUARD_GUARD_SIMULATOR_DEVICE_H_

#include <c10/core/Device.h>

#include "guard/abi/events.h"

namespace devguard::simulator {

void InstallDevices(int count, const SimulatorSink& sink);

// On the current stream of `device`.
void EmitCopy(c10::Device device, TransferKind kind, int64_t bytes, const void* host = nullptr,
              Memory memory = Memory::kPageable);
void EmitSync(c10::Device device);
// The current stream of `to` waits for that of `from`.
void EmitOrder(c10::Device from, c10::Device to);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_DEVICE_H_
