// async-race: a call touches a buffer that a non_blocking copy may still be using. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_RACES_H_
#define DEVGUARD_BINDINGS_RACES_H_

#include "bindings/trampolines.h"
#include "guard/core/stream_order.h"

namespace devguard {

// `host` is null for pageable memory.
void WatchInFlight(AsyncCopy copy, PyObject* host, PyObject* gpu, const Fence& stream);

// Runs before a hook's handler while any copy is in flight. In migrate mode it waits for a copy
// that the call would race with. Returns false with an exception set in strict mode.
bool CheckForRace(const Call& call);

// A repair reads or writes operands on the host that torch's own call would have left alone.
// Throws.
void AwaitHostOperands(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_RACES_H_
