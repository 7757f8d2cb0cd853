// CUPTI's one subscriber slot. The library is found at run time, so the guard works without it.
// Callers serialize these functions, and hold no lock that a callback takes.
#ifndef DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_
#define DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cupti_hooks/driver_calls.h"

namespace devguard {

// Takes the slot, and watches no call yet. `shared` asks to stand beside a tool that allows that,
// which needs CUPTI 13.3. The error is AlreadyExists if another tool has the slot.
absl::Status SubscribeToCupti(const DriverListener& listener, bool shared);

bool IsSubscribedToCupti();

// Each watched call costs time, so launches are only watched while there is a reason.
void WatchTransferCalls();
enum class LaunchWatch : uint8_t { kTimeline = 1, kAccesses = 2, kHostPointers = 4 };
void WatchLaunches(LaunchWatch reason, bool on);

// Frees the slot for a tool that uses the same copy of CUPTI.
void UnsubscribeFromCupti();

// The copy that devguard has ever subscribed to, or nothing. The driver turns away every other copy
// from then on, even after a detach.
std::string UsedCuptiPath();

// Also takes CUPTI out of the driver. Left there, it slows each launch once it has recorded.
// Before CUDA 12.6 this only frees the slot.
void DetachCupti();

// A process with no CUDA context has no pinned memory or stream yet. This query creates no context.
std::vector<int> GpusWithContext();

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_SUBSCRIPTION_H_
