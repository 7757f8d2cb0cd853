// CUPTI's one subscriber slot. The library is loaded at run time, so the guard works without it.
// Callers serialize these functions, and hold no lock that a callback takes.
#ifndef DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_
#define DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_

#include "absl/status/status.h"
#include "cupti_hooks/driver_calls.h"

namespace devguard {

// Does nothing if already subscribed. The error says why transfers go uncounted.
absl::Status SubscribeToCupti(const TransferListener& listener);

// Frees the slot for another tool. Returns whether devguard held it.
bool UnsubscribeFromCupti();

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_
