// Turns queued races into findings of async-race and stream-race. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_RULES_RACE_REPORTS_H_
#define DEVGUARD_BINDINGS_RULES_RACE_REPORTS_H_

#include "absl/strings/string_view.h"
#include "bindings/guard/scopes.h"

namespace devguard {

// Around a call of the program's. Returns false, with an exception set, for a race that this thread
// has met in strict mode. Other threads raise their own.
bool RaiseForRaces();

// Where nothing can be raised. A race in strict mode fails its block or the run, unless it is left
// for the thread's next call.
void ReportRaces(bool leaves_strict_ones);

bool MustVouchFor(Rule rule, ExpressionId expression, const Scope& scope);

// Neither a race nor its absence can be shown, so strict mode fails with that reason.
void LeaveUnchecked(Rule rule, ExpressionId expression, absl::string_view reason,
                    const Scope& scope = CurrentScope());

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_RULES_RACE_REPORTS_H_
