// Runs a hooked call again under the dispatcher's fallback, to look at its operator or to repair
// it.
#ifndef DEVGUARD_BINDINGS_PLANNERS_H_
#define DEVGUARD_BINDINGS_PLANNERS_H_

#include <optional>

#include "bindings/trampolines.h"
#include "guard/core/misplacement.h"

namespace devguard {

// For a call that has failed: finds its misplaced operand, and changes nothing.
std::optional<Misplacement> Inspect(const Call& call, int gpu_count);

// Runs the call, unless an operand is misplaced beyond doubt. Returns that or sets `result`.
std::optional<Misplacement> RunIfInOrder(const Call& call, PyObject*& result);

// Runs the call with its operands moved, and adds what was copied to `bytes`.
PyObject* RunMoved(const Call& call, int gpu_count, int64_t& bytes);

PyObject* RunWith(const Call& call, Planner& planner);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_PLANNERS_H_
