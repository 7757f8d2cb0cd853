// Asks the Python layer what the user's source and objects show. Needs the GIL. If that fails,
// the evidence is empty and there is no hint.
#ifndef DEVGUARD_BINDINGS_GUARD_EVIDENCE_H_
#define DEVGUARD_BINDINGS_GUARD_EVIDENCE_H_

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "guard/repair/call_fault.h"
#include "guard/rules/mixed_devices.h"

namespace devguard {

struct Suspect {
  py::object value = py::none();  // None if torch derived it from an argument.
  Call::Position position;
  Place place;
  bool written = false;
};

StrayEvidence CollectStrayEvidence(const Stack& stack, const Suspect& stray, py::handle anchor,
                                   Device destination);

// Where the user's statement has these arguments of its own call. All of them, or none.
std::vector<Piece> CollectGpuArguments(const Stack& stack,
                                       const std::vector<Call::Position>& positions);

// For a tensor that has to go to `destination` before `function` takes it.
Explanation ExplainTensor(const Stack& stack, const char* function, const char* argument,
                          const Suspect& stray, py::handle anchor, Device destination);

// For an error that has already left its frames, which are given as the callbacks take them.
Explanation ExplainTensorInTraceback(py::handle frames, size_t site, const char* function,
                                     py::handle stray, Device destination);

// Works out the explanation's cause and exact edits from the source files.
void AddEdits(Rule rule, const Site& site, Explanation& explanation);

Explanation ExplainFault(const Stack& stack, const CallFault& fault);

HostReadEvidence CollectHostReadEvidence(const Stack& stack, py::handle tensor);

CopyEvidence CollectCopyEvidence(ExpressionId expression);

// `explain` is an adapter's function from the statement at the site to its hint.
Explanation CollectExplanation(const Stack& stack, py::handle explain);

// From an adapter's Hint.
Explanation ReadExplanation(py::handle hint);

// The statement at the site, if a line can go before it.
std::optional<Excerpt> ExcerptBefore(const Stack& stack);

// The statement at the site, or empty.
std::string SourceAtSite(const Stack& stack);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_EVIDENCE_H_
