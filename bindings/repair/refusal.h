// The response to an operator that torch has refused, or is about to. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_REFUSAL_H_
#define DEVGUARD_BINDINGS_REPAIR_REFUSAL_H_

#include <optional>

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/incident.h"
#include "guard/repair/refused_call.h"

namespace devguard {

// All that it takes to repair the same call again.
struct KnownRepair {
  Rule rule;
  PyObject* error_type;
  bool writes_host_memory;
  bool stray_is_written;
  uint64_t strays;  // A bit for each tensor of the call that belongs on a GPU.
};

struct Response {
  PyObject* result;
  std::optional<KnownRepair> repeatable;  // Set if the repair has only made copies for this call.
};

// `error` is null if the call has not been tried.
Response Respond(const Call& call, const RefusedCall& found, const Error* error);

// The short way for a repeat. Returns nothing if the call needs the full response.
std::optional<PyObject*> RepairAgain(const Call& call, const KnownRepair& known);

Explanation Explain(const Call& call, const RefusedCall& found, const Stack& stack);

// "Moved 4 tensors of model or optimizer state to cuda:0."
std::string RelocationOutcome(size_t tensors, Device device);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_REFUSAL_H_
