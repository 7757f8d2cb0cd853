// Books each copy and sync: in the ledger, against the copies in flight, and on the timeline.
// Runs on the thread that made the CUDA call, perhaps without the GIL.
#ifndef DEVGUARD_GUARD_CORE_INTAKE_H_
#define DEVGUARD_GUARD_CORE_INTAKE_H_

#include <cstdint>

#include "guard/core/events.h"
#include "guard/core/rules.h"
#include "guard/core/sites.h"

namespace devguard {

// The latest copy that this thread made.
struct LatestCopy {
  TransferEvent event;
  SpotId spot = kNowhere;
  bool awaited = true;      // A sync has followed it.
  bool round_trip = false;  // It has been counted as one.
};

// Nothing counts towards advice that is `allowed`.
void TakeTransfer(const TransferEvent& event, const Caller& caller, RuleSet allowed);
// This thread's sync has returned.
void TakeSyncEnd(int64_t now_ns);

const LatestCopy& ThisThreadsCopy();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_INTAKE_H_
