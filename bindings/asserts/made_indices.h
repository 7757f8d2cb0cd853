// Some functions make indices whose range follows from their arguments, as argmax does. Noting it
// spares the check kernel where they are used. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_ASSERTS_MADE_INDICES_H_
#define DEVGUARD_BINDINGS_ASSERTS_MADE_INDICES_H_

#include "bindings/cpython/trampolines.h"

namespace devguard {

void HookIndexMakers(Interceptor interceptor);
void NoteMadeIndices(const Call& call, PyObject* result);  // For a call of one of those.

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_MADE_INDICES_H_
