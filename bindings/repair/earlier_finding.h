// A write that is refused because of an earlier repair has that repair's cure. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_EARLIER_FINDING_H_
#define DEVGUARD_BINDINGS_REPAIR_EARLIER_FINDING_H_

#include "bindings/cpython/frames.h"
#include "guard/policy/findings.h"

namespace devguard {

// The explanation of the finding on that expression's line, for the statement that is running now.
// That line is its origin.
Explanation EarlierExplanation(Rule rule, ExpressionId repaired, const Stack& stack);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_EARLIER_FINDING_H_
