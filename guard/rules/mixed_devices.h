// mixed-devices: the messages. _devguard/cures/mixed_devices.py finds the cause and the edit.
#ifndef DEVGUARD_GUARD_RULES_MIXED_DEVICES_H_
#define DEVGUARD_GUARD_RULES_MIXED_DEVICES_H_

#include <string>

#include "guard/abi/tensor_facts.h"
#include "guard/history/provenance.h"
#include "guard/policy/cure.h"

namespace devguard {

// An operand on the wrong device.
struct Stray {
  std::string op;  // Without its namespace.
  Operand operand;
  bool has_anchor = true;  // False if the argument belongs on the CPU whatever the others are.
  Provenance provenance;
};

// These take the names "stray", "description" and "anchor" from the cure.
Explanation ExplainStray(const Stray& stray, const Cure& cure);

// A numpy array as the second operand of a GPU tensor's arithmetic.
Explanation ExplainArrayOperand(const TensorFacts& tensor, const Cure& cure);

// `taken` is the line that has asked for the address.
Explanation ExplainHostArgument(const char* kernel, const TensorFacts& tensor, const Site& taken);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MIXED_DEVICES_H_
