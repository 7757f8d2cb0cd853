// Decides whether CUPTI's callbacks or the import slots feed the ledger. Only one does at a time,
// so nothing is counted twice. Everything here needs the GIL, unless it says otherwise.
#ifndef DEVGUARD_BINDINGS_GUARD_LEDGER_SOURCE_H_
#define DEVGUARD_BINDINGS_GUARD_LEDGER_SOURCE_H_

#include <string>

namespace devguard {

// Starts the ledger once torch has started CUDA, and steps aside for torch.profiler.
void WatchCudaTransfers();

// Pinning memory and making a stream start the driver without torch's own start-up call.
void StartLedgerEarly();

// After a change of the options. Also starts or stops the timeline.
void FollowOptions();

// Before a backward pass, which may be the first or the last of `timeline_steps`.
void FollowTimelineSteps();

// After the watch for races has started or stopped. Only CUPTI shows other libraries' kernels.
void FollowStreamWatch();
// The same, before the first of the open captures of CUDA graphs, and after the last.
void FollowCaptures(bool is_capturing);

// Before a budget or a strict scope, for which no call should go unseen.
void BeforeCheckedScope();

// Patches libraries that native code has loaded. Their calls until now count as unseen.
void CatchUpWithLibraries();

// Whether every sync is being seen.
bool SyncsAreWatched();

// Whether a profiler is recording, which must see only what the program itself does.
bool IsProfiling();

// This library reaches CUDA in a way that no import slot shows.
void NoteLibraryBeyondSlots(const std::string& library);
// The same, for one that has just started CUDA.
void LibraryHasStartedCuda(const std::string& library);

// CUPTI is this profiler's until TakeCuptiBack().
void YieldCupti(const std::string& profiler);
void TakeCuptiBack();
// For a tool that may keep CUPTI.
void LeaveCuptiForGood(const std::string& tool);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_LEDGER_SOURCE_H_
