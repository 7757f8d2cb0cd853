// The response to an operator that torch has refused, or is about to. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REFUSAL_H_
#define DEVGUARD_BINDINGS_REFUSAL_H_

#include <optional>

#include "bindings/incident.h"
#include "bindings/trampolines.h"
#include "guard/core/misplacement.h"

namespace devguard {

struct Response {
  PyObject* result;
  bool copied_only;  // It was repaired, and the same call will need the same repair again.
};

// `error` is null if the call has not been tried.
Response Respond(const Call& call, const Misplacement& found, const Error* error);

Explanation Explain(const Call& call, const Misplacement& found, const Stack& stack);

// "Moved 4 lasting tensors to cuda:0."
std::string RelocationOutcome(size_t tensors, Device device);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REFUSAL_H_
