// The hook around every operator: it lets torch run the call, and acts if torch refuses.
#ifndef DEVGUARD_BINDINGS_MIXED_DEVICES_H_
#define DEVGUARD_BINDINGS_MIXED_DEVICES_H_

#include "bindings/trampolines.h"

namespace devguard {

PyObject* GuardOperator(const Call& call);

// A copy made during a capture would be missing from the graph's replays.
bool IsCapturing();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MIXED_DEVICES_H_
