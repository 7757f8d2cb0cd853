// The wording of the rules that need only one message. _devguard/cures has their edits.
#ifndef DEVGUARD_GUARD_RULES_MESSAGES_H_
#define DEVGUARD_GUARD_RULES_MESSAGES_H_

#include <cstdint>
#include <string>

#include "guard/abi/tensor_facts.h"
#include "guard/history/provenance.h"
#include "guard/policy/cure.h"
#include "guard/repair/call_fault.h"

namespace devguard {

// cpu-argument and missing-device.
Explanation ExplainCallFault(const CallFault& fault, const Cure& cure);

// host-read. `reader` is the package that asked for the data, or empty if the user's line did.
Explanation ExplainHostRead(const TensorFacts& tensor, const Provenance& provenance,
                            const std::string& reader, const Cure& cure);

// moved-leaf.
enum class LeafSymptom : uint8_t { kEmptyGrad, kOrphaned, kStale, kRefusedByOptimizer };

Explanation ExplainMovedLeaf(LeafSymptom symptom, const Site& access, const Cure& cure);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MESSAGES_H_
