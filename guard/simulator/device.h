// The simulated GPUs as torch's runtime sees them: current device, streams, events and hooks.
// Work runs when it is issued, so a stream is only a number and an event is always complete.
#ifndef DEVGUARD_GUARD_SIMULATOR_DEVICE_H_
#define DEVGUARD_GUARD_SIMULATOR_DEVICE_H_

#include <c10/core/Device.h>

#include "guard/core/transfer_kind.h"

namespace devguard::simulator {

using TransferSink = void (*)(TransferKind kind, int64_t bytes);

void InstallDevices(int count, TransferSink sink);

// Checks the ordinal, and fills in the current one where none is given. Throws in a child that
// was forked after the first use, as CUDA does.
c10::Device Resolve(c10::Device device);

void Emit(TransferKind kind, int64_t bytes = 0);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_DEVICE_H_
