// CUPTI's one subscriber slot. The library is found at run time, so the guard works without it.
// Callers serialize these functions, and hold no lock that a callback takes.
#ifndef DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_
#define DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_

#include "absl/status/status.h"
#include "cupti_hooks/driver_calls.h"

namespace devguard {

// Watches copies and syncs. Does nothing if already subscribed. The error says why they go
// uncounted.
absl::Status SubscribeToCupti(const DriverListener& listener);

// Each watched call costs time, so the other groups are only watched when they are needed.
// A callback may call this too.
void WatchDriverCalls(CallGroup group, bool on);

// Frees the slot for another tool. Returns whether devguard held it.
bool UnsubscribeFromCupti();

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_
