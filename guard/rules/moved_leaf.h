// moved-leaf: the message and the hint.
#ifndef DEVGUARD_GUARD_RULES_MOVED_LEAF_H_
#define DEVGUARD_GUARD_RULES_MOVED_LEAF_H_

#include <cstdint>

#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"

namespace devguard {

enum class LeafSymptom : uint8_t { kEmptyGrad, kOrphaned, kStale, kRefusedByOptimizer };

Explanation ExplainMovedLeaf(LeafSymptom symptom, const Site& access, const CopyEvidence& copy);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MOVED_LEAF_H_
