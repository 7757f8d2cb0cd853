// Feeds the ledger and the timeline, from CUPTI or from the simulator.
#ifndef DEVGUARD_BINDINGS_GUARD_TRANSFER_FEED_H_
#define DEVGUARD_BINDINGS_GUARD_TRANSFER_FEED_H_

#include "guard/abi/events.h"
#include "guard/abi/tensor_facts.h"

namespace devguard {

// Subscribes to CUPTI once torch has started CUDA, and steps aside for torch.profiler. This and
// the next three need the GIL.
void WatchCudaTransfers();

// Starts or stops the timeline.
void FollowTimelineOption();

// Whether every sync is being seen.
bool SyncsAreWatched();

// Whether a profiler is recording, which must see only what the program itself does.
bool IsProfiling();

// From now on, also reports how streams and events wait for each other.
void WatchOrdering();

// Of torch, on this thread. Needs the GIL, and throws.
Fence CurrentStream(Device device);

// Subscribes first, or the ledger would not know that memory to be pinned. Needs the GIL.
void BeforePinning();

// For other libraries' adapters. The second steps aside for a profiler, or resumes.
void CudaHasStarted();
void YieldCupti(bool yield);

// A thread of the library's own is about to make this copy for the calling line.
void ExpectCopy(bool upload, int64_t bytes);

const EventSink& SimulatorSink();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_TRANSFER_FEED_H_
