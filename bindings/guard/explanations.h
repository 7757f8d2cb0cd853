// Puts together the explanations that several rules share. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_EXPLANATIONS_H_
#define DEVGUARD_BINDINGS_GUARD_EXPLANATIONS_H_

#include "bindings/guard/cures.h"
#include "bindings/guard/step_recording.h"
#include "guard/repair/call_fault.h"
#include "guard/rules/mixed_devices.h"

namespace devguard {

struct MixedCall {
  const char* function;  // Static.
  Stray stray;           // The one that the message names.
  py::handle value;      // Its object, or None if torch has derived it from an argument.
  Call::Position position;
  py::handle anchor;      // An operand on the right device, or None.
  KnownOperands uploads;  // What has to get to the GPU.
  Device gpu;
};

// The facts for cures/mixed_devices.py, without the frames. Fills in the stray's provenance.
py::dict FactsOf(MixedCall& call, const Caller& caller);

Explanation ExplainMixedCall(const Stack& stack, MixedCall call);

// For one tensor that has to go to `destination` before `function` takes it.
MixedCall CallWithStray(const char* function, const char* argument, py::handle stray,
                        py::handle anchor, Device destination);

Explanation ExplainFault(const Stack& stack, const CallFault& fault);

// A write that is refused because of an earlier repair has that repair's cure.
// The explanation of the finding on that expression's line, for the statement that is running now.
// That line is its origin.
Explanation EarlierExplanation(Rule rule, ExpressionId repaired, const Stack& stack);

inline Caller CallerOf(const Stack& stack) { return {stack.expression, stack.to_site == 1}; }

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_EXPLANATIONS_H_
