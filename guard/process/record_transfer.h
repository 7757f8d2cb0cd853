// Books each copy and sync: in the ledger, against the copies in flight, and on the timeline.
// Runs on the thread that made the CUDA call, perhaps without the GIL.
#ifndef DEVGUARD_GUARD_PROCESS_RECORD_TRANSFER_H_
#define DEVGUARD_GUARD_PROCESS_RECORD_TRANSFER_H_

#include <cstdint>

#include "guard/abi/events.h"
#include "guard/advice/advice_rule.h"
#include "guard/base/sites.h"
#include "guard/transfers/scope_block.h"

namespace devguard {

// The latest copy that this thread made.
struct LatestCopy {
  TransferEvent event;
  ExpressionId expression = kNowhere;
  bool awaited = true;  // A sync has followed it.
};

// `blocks` cover the call. Their budgets are charged, and advice that they allow is not counted.
void RecordTransfer(const TransferEvent& event, const Caller& caller, const ScopeBlocks& blocks);
// Shows the advice rules the tensor behind this thread's latest copy. Returns whether the
// expression has a habit for which the building of CPU tensors is worth timing.
bool RecordTensorCopy(const SeenTensorCopy& copy, const Caller& caller, RuleSet allowed);

// This thread's sync has returned.
void RecordSyncEnd(int64_t now_ns);

const LatestCopy& ThisThreadsCopy();
// For a copy that has been dealt with, or that only went into a CUDA graph.
void ForgetThisThreadsCopy();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_RECORD_TRANSFER_H_
