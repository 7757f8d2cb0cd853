// Calls that refuse a GPU argument before they reach the dispatcher.
#ifndef DEVGUARD_BINDINGS_HOST_ARGUMENTS_H_
#define DEVGUARD_BINDINGS_HOST_ARGUMENTS_H_

#include "bindings/trampolines.h"

namespace devguard {

// Generator.set_state(), and so torch.set_rng_state().
PyObject* GuardRngState(const Call& call);

// torch.Tensor(data, device=...) and the typed constructors.
PyObject* GuardConstructor(const Call& call);

PyObject* GuardPinning(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_HOST_ARGUMENTS_H_
