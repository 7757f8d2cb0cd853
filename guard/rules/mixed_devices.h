// mixed-devices: the message, and the line of code that cures the cause.
#ifndef DEVGUARD_GUARD_RULES_MIXED_DEVICES_H_
#define DEVGUARD_GUARD_RULES_MIXED_DEVICES_H_

#include <string>
#include <vector>

#include "guard/abi/tensor_facts.h"
#include "guard/origins/history.h"
#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"

namespace devguard {

// An operand on the wrong device.
struct Stray {
  std::string op;  // Without its namespace.
  Operand operand;
  bool has_anchor = true;  // False if the argument belongs on the CPU whatever the others are.
  History history;
};

Explanation ExplainStray(const Stray& stray, const StrayEvidence& evidence);

// For a write to a CPU tensor that shares its memory with an array. The tensor cannot move, so the
// hint brings `gpu_arguments` to it. They are in source order. Without them there is no hint.
Explanation ExplainWriteToArray(const Stray& target, const StrayEvidence& evidence,
                                const std::vector<Piece>& gpu_arguments);

// For a CPU tensor with a GPU index. The repair moves the index, but the cause is usually that the
// indexed tensor was never moved.
Explanation PreferCureOfIndexed(Explanation index, Explanation indexed);

// A numpy array as the second operand of a GPU tensor's arithmetic.
Explanation ExplainArrayOperand(const TensorFacts& tensor, const StrayEvidence& evidence);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MIXED_DEVICES_H_
