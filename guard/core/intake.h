// Books each copy and sync: in the ledger, against the copies in flight, and on the timeline.
// Runs on the thread that made the CUDA call, perhaps without the GIL.
#ifndef DEVGUARD_GUARD_CORE_INTAKE_H_
#define DEVGUARD_GUARD_CORE_INTAKE_H_

#include <cstdint>

#include "guard/core/blocks.h"
#include "guard/core/events.h"
#include "guard/core/sites.h"

namespace devguard {

// The latest copy that this thread made.
struct LatestCopy {
  TransferEvent event;
  SpotId spot = kNowhere;
  bool awaited = true;      // A sync has followed it.
  bool round_trip = false;  // It has been counted as one.
};

// `blocks` cover the call. Their budgets are charged, and advice that they allow is not counted.
void TakeTransfer(const TransferEvent& event, const Caller& caller, const Blocks& blocks);
// This thread's sync has returned.
void TakeSyncEnd(int64_t now_ns);

// While it lives, this thread's calls are devguard's own trials and count for nothing.
class Uncounted {
 public:
  Uncounted();
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted();
};

const LatestCopy& ThisThreadsCopy();
// For a copy that has been dealt with, or that only went into a CUDA graph.
void ForgetThisThreadsCopy();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_INTAKE_H_
