// The program may see each call only once. This decides how to learn whether torch refuses a call
// with mixed devices without breaking that.
#ifndef DEVGUARD_GUARD_REPAIR_ATTEMPTS_H_
#define DEVGUARD_GUARD_REPAIR_ATTEMPTS_H_

#include "guard/abi/torch_api.h"
#include "guard/repair/placement.h"

namespace devguard {

enum class Approach : uint8_t {
  kTry,        // Run it. A refusal leaves no trace, so a repair can follow.
  kRehearse,   // A watcher would see a refusal, so try it first where none is looking.
  kTrustPlan,  // Even that would leave a trace, but the devices alone show that torch refuses.
  kRunOnce,    // Neither is safe. Run it, and let a refusal stand.
};

Approach ChooseApproach(const OperatorCall& call, const Plan& plan);

// Whether torch would refuse the call, as far as that can be known without a trace.
bool RefusedInAdvance(OperatorCall& call, const Plan& plan);

// Why a call that torch has already refused must not run again, if there is a reason.
Obstacle RetryObstacle(const OperatorCall& call, const Plan& plan);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPAIR_ATTEMPTS_H_
