// A repair sometimes copies a tensor that the program meant to share memory with, as in
// `p.grad = view`. While both sides live, each write to one is copied to the other. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_TIES_H_
#define DEVGUARD_BINDINGS_REPAIR_TIES_H_

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/observers.h"
#include "guard/policy/policy.h"

namespace devguard {

// Why this tensor cannot be tied to a new copy, if it cannot. The copy will take the place of
// `replaced`, which may be None.
Obstacle TieObstacle(PyObject* original, PyObject* replaced);

// Throws.
void TieTensors(PyObject* original, PyObject* copy);

// Brings all ties up to date, with what `finished` has just written if that is given. Returns false
// with an exception set if a write could not be copied.
bool UpdateTies(const Call* finished = nullptr);

// Updates the ties around each call, for as long as there are any.
extern const Observer kTies;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_TIES_H_
