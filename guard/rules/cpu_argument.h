// cpu-argument: the message and the hint.
#ifndef DEVGUARD_GUARD_RULES_CPU_ARGUMENT_H_
#define DEVGUARD_GUARD_RULES_CPU_ARGUMENT_H_

#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"
#include "guard/repair/call_fault.h"

namespace devguard {

Explanation ExplainCpuArgument(const CallFault& fault, const CallEvidence& evidence);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_CPU_ARGUMENT_H_
