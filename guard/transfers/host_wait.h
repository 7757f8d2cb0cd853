// What a copy call does to the host before it returns.
#ifndef DEVGUARD_GUARD_TRANSFERS_HOST_WAIT_H_
#define DEVGUARD_GUARD_TRANSFERS_HOST_WAIT_H_

#include "guard/abi/events.h"

namespace devguard {

struct HostWait {
  bool stalls = false;  // It blocks while the GPU is behind, so it counts as a sync.
  bool drains = false;  // All earlier work on its stream has finished by then.
};

HostWait WaitOf(const TransferEvent& copy);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_HOST_WAIT_H_
