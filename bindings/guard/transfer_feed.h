// Books the calls that CUPTI, the import slots or the simulator report, each against its caller.
#ifndef DEVGUARD_BINDINGS_GUARD_TRANSFER_FEED_H_
#define DEVGUARD_BINDINGS_GUARD_TRANSFER_FEED_H_

#include "bindings/guard/scopes.h"
#include "cupti_hooks/driver_calls.h"
#include "guard/abi/events.h"
#include "guard/process/runtime.h"

namespace devguard {

// With the mode off, only a scope can want the events.
[[gnu::always_inline]] inline bool IsCounting(Runtime& runtime) {
  return runtime.Works(Part::kTransfers) &&
         (runtime.options().mode != Mode::kOff || open_blocks.load(std::memory_order_relaxed) > 0);
}

const DriverListener& CudaListener();
// For the import slots, while CUPTI may or may not be reporting the same calls. It counts nothing.
const DriverListener& ListenerBetweenSources();

// The copies that a CUDA graph makes have no call, so a budget cannot count them.
void NoteGraphReplay();
const SimulatorSink& SinkForSimulator();

// The program may have waited for its work so far in a way that was not seen.
void DoubtOrder();

// A thread of the library's own is about to make this copy for the calling line.
void ExpectCopy(bool upload, int64_t bytes);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_TRANSFER_FEED_H_
