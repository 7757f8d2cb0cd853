// For the hooks of torch.ops, which are installed as each operator is looked up. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_RULES_HOST_SNAPSHOTS_H_
#define DEVGUARD_BINDINGS_RULES_HOST_SNAPSHOTS_H_

#include "bindings/cpython/trampolines.h"

namespace devguard {

// The interceptor of a call such as .to(), which returns its input if that is already in place.
PyObject* GuardMove(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_RULES_HOST_SNAPSHOTS_H_
