// Without a GPU, a move leaves a tensor's memory where it is. This makes the copy that a GPU would
// have made. Everything here needs the GIL, and throws.
#ifndef DEVGUARD_BINDINGS_REPAIR_MEANT_MOVES_H_
#define DEVGUARD_BINDINGS_REPAIR_MEANT_MOVES_H_

#include "bindings/cpython/python_error.h"
#include "bindings/cpython/trampolines.h"
#include "guard/history/aliasing.h"

namespace devguard {

// `result` is what the call has returned on the CPU.
py::object AsIfMoved(const Call& call, py::object result, Meant destination);

// A move from or to an unknown device might not have copied. That shows only once one side is
// written to while the other lives, so this refuses such a write.
void CheckWritesToUnsureCopies(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_MEANT_MOVES_H_
