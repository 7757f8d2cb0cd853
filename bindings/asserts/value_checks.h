// Decides how to learn whether a call's values are in bounds: from what is known, by reading them
// now, or from a check kernel, whose result is read once the operator has failed. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_ASSERTS_VALUE_CHECKS_H_
#define DEVGUARD_BINDINGS_ASSERTS_VALUE_CHECKS_H_

#include <optional>

#include "bindings/asserts/demands.h"
#include "guard/rules/device_assert.h"

namespace devguard {

struct BadValue {
  CheckedUse use;
  Sighting sighting;
};

// Returns only what is certain before the launch. It may release the GIL.
std::optional<BadValue> CheckValues(const Call& call, const DemandedValues& demanded);

// What a check kernel has seen just before a kernel that asserts on it.
std::optional<BadValue> BadValueSeenOnGpu();

// For a process whose CUDA context is worth a wait before each launch, as a notebook's is.
void CheckBeforeEachLaunch();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_VALUE_CHECKS_H_
