// host-read: the message and the hint.
#ifndef DEVGUARD_GUARD_RULES_HOST_READ_H_
#define DEVGUARD_GUARD_RULES_HOST_READ_H_

#include <string>

#include "guard/abi/tensor_facts.h"
#include "guard/origins/history.h"
#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"

namespace devguard {

// `reader` is the package that asked for the data, or empty if the user's own line did.
Explanation ExplainHostRead(const TensorFacts& tensor, const History& history,
                            const std::string& reader, const HostReadEvidence& evidence);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_HOST_READ_H_
