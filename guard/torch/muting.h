// torch copies the arguments of each operator for its observers, which is most of their cost. Two
// of three calls are views and composites, which devguard ignores. So while it is the only
// observer, it has torch pass over those. Any thread.
#ifndef DEVGUARD_GUARD_TORCH_MUTING_H_
#define DEVGUARD_GUARD_TORCH_MUTING_H_

#include "guard/torch/schemas.h"

namespace devguard {

// For each call that devguard observes. `use` may be null.
void MuteIfIdle(const at::RecordFunction& call, const DataUse* use);
void UnmuteOperators();

// Someone else observes, or is about to. Nothing is muted from then on.
void ShowAllOperators();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_MUTING_H_
