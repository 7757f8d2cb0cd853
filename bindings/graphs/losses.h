// Hooks the calls that take memory from a graph in other ways than by ending a storage.
#ifndef DEVGUARD_BINDINGS_GRAPHS_LOSSES_H_
#define DEVGUARD_BINDINGS_GRAPHS_LOSSES_H_

#include "bindings/cpython/trampolines.h"

namespace devguard {

// All of these need the GIL. The first runs the call with `run`.
PyObject* AroundResize(const Call& call, Interceptor run);
void WatchGradientSetter();  // Only once there is a graph, since every step pays for it.
PyObject* AroundClearingWorkspaces(const Call& call);
PyObject* BeforeEmptyingCache(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GRAPHS_LOSSES_H_
