// Shared with the simulator, so free of abseil.
#ifndef DEVGUARD_GUARD_CORE_TRANSFER_KIND_H_
#define DEVGUARD_GUARD_CORE_TRANSFER_KIND_H_

#include <cstdint>

namespace devguard {

enum class TransferKind : uint8_t { kHostToDevice, kDeviceToHost, kDeviceToDevice, kPeer, kSync };

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_TRANSFER_KIND_H_
