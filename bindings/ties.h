// A repair sometimes copies a tensor that the program meant to share memory with, as in
// `p.grad = view`. While both sides live, each write to one is copied to the other. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_TIES_H_
#define DEVGUARD_BINDINGS_TIES_H_

#include "bindings/trampolines.h"
#include "guard/core/policy.h"

namespace devguard {

// Why writes to this tensor could go unseen, if they could.
Obstacle TieObstacle(PyObject* original);

// Throws.
void TieTensors(PyObject* original, PyObject* copy);

// Brings all ties up to date, with what `finished` has just written if that is given. Returns false
// with an exception set if a write could not be copied.
bool UpdateTies(const Call* finished = nullptr);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_TIES_H_
