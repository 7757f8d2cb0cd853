// How many simulated GPUs there are, and which one is current.
#ifndef DEVGUARD_GUARD_SIMULATOR_ORDINALS_H_
#define DEVGUARD_GUARD_SIMULATOR_ORDINALS_H_

#include <c10/core/Device.h>

#include <atomic>

namespace devguard::simulator {

inline c10::DeviceIndex device_count = 0;
inline thread_local c10::DeviceIndex current_index = 0;
inline std::atomic<bool> used = false;  // Whether CUDA would have started by now.

void SetDeviceCount(int count);

// Checks the ordinal, and fills in the current one where none is given. Throws in a child that
// was forked after the first use, as CUDA does.
c10::Device Resolve(c10::Device device);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_ORDINALS_H_
