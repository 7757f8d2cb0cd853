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

// async-race. StreamOrder decides whether there is a race.
struct RaceKind {
  bool on_result = false;  // Otherwise it is on the copy's source.
  bool writes = false;
  bool from_stream = false;  // Another stream touches the data, and not the host.
};
Explanation ExplainRace(RaceKind race, const Site& access, const Cure& cure);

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
