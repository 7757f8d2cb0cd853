// Feeds the ledger, from CUPTI or from the simulator.
#ifndef DEVGUARD_BINDINGS_TRANSFERS_H_
#define DEVGUARD_BINDINGS_TRANSFERS_H_

#include <cstdint>

#include "guard/core/transfer_kind.h"

namespace devguard {

// Subscribes to CUPTI once torch has started CUDA, and steps aside for torch.profiler. Needs the
// GIL.
void WatchCudaTransfers();

// The simulator's sink. Any thread, with or without the GIL.
void RecordSimulatedTransfer(TransferKind kind, int64_t bytes);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_TRANSFERS_H_
