// Asks the Python layer for edits. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_CURES_H_
#define DEVGUARD_BINDINGS_GUARD_CURES_H_

#include <optional>
#include <string>

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "guard/policy/cure.h"

namespace devguard {

using py::literals::operator""_a;

// Calls cure(**facts()) in the module of that name in _devguard/cures. Nothing if that returns
// None. If it fails, the cure is empty.
std::optional<Cure> FindCure(const char* name, absl::FunctionRef<py::dict()> facts);

// For a cure that also takes `frames`, and `site`, the position of the user's own among them.
Cure FindCure(const char* name, const Stack& stack, absl::FunctionRef<py::dict()> facts);

// These are facts as the cures take them: a Span or None, and an index or a keyword.
py::object SpanOf(ExpressionId expression);
py::object ToPython(Call::Position position);
// The other way, for a place that Python has found in the source.
ExpressionId ExpressionAt(py::handle span, py::handle function);

// The statement of an expression, or empty.
std::string StatementText(ExpressionId expression);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_CURES_H_
