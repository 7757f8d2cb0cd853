// The mixes of devices that a real GPU refuses.
#ifndef DEVGUARD_GUARD_SIMULATOR_REFUSALS_H_
#define DEVGUARD_GUARD_SIMULATOR_REFUSALS_H_

#include <ATen/core/dispatch/Dispatcher.h>

namespace devguard::simulator {

// Returns the device that the call runs on, or throws what CUDA's kernel would.
c10::Device CheckDevices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_REFUSALS_H_
