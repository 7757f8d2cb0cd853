// async-race: the host touches a buffer that a non_blocking copy may still be using. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_RACES_H_
#define DEVGUARD_BINDINGS_RACES_H_

#include "bindings/trampolines.h"
#include "guard/core/in_flight.h"

namespace devguard {

void WatchInFlight(AsyncCopy copy, void* storage, Fence stream);

// Stands in front of a hook's handler while any copy is in flight.
PyObject* GuardInFlight(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_RACES_H_
