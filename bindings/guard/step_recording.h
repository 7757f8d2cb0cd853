// Records what the program does with CPU tensors in the graph of steps. Needs the GIL. No pointer
// to an Origin outlasts a call, since `devguard fix` has its Python look at each new step.
#ifndef DEVGUARD_BINDINGS_GUARD_STEP_RECORDING_H_
#define DEVGUARD_BINDINGS_GUARD_STEP_RECORDING_H_

#include "bindings/cpython/python_error.h"
#include "bindings/guard/known_operands.h"
#include "guard/abi/tensor_facts.h"
#include "guard/history/provenance.h"
#include "guard/history/steps.h"

namespace devguard {

StepGraph& Steps();

// Called as listener(frames, step, operands) for a new step, and for each new input of one.
inline PyObject* step_listener = nullptr;

// `result` is the CPU tensor that the call has made or written to, or null.
void RecordStep(Step::Kind kind, const Call& call, KnownOperands&& operands, PyObject* result,
                const Caller& caller);

// `operands` gets the position of each stray among the step's inputs, with the stray.
StepId RecordFault(const char* function, const KnownOperands& strays, const Caller& caller,
                   py::dict* operands = nullptr);

// A temporary made on the `fault` line is traced to the line that made its first operand.
Provenance ProvenanceOf(const Place& place, ExpressionId fault);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_STEP_RECORDING_H_
