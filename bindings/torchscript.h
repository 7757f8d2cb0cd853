// A TorchScript call runs many operators and cannot be repeated, so the dispatcher's fallback
// stays on throughout and repairs each operator on the spot.
#ifndef DEVGUARD_BINDINGS_TORCHSCRIPT_H_
#define DEVGUARD_BINDINGS_TORCHSCRIPT_H_

#include "bindings/trampolines.h"

namespace devguard {

PyObject* GuardScript(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_TORCHSCRIPT_H_
