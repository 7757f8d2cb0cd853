// Reports the memory that each operator is about to touch. It uses a RecordFunction callback, which
// sees every thread, backward passes included, and costs nothing once it is removed.
#ifndef DEVGUARD_GUARD_TORCH_ACCESSES_H_
#define DEVGUARD_GUARD_TORCH_ACCESSES_H_

#include <c10/core/TensorImpl.h>

#include "guard/abi/accesses.h"

namespace devguard {

// One thread at a time.
void ObserveOperators(const AccessSink* sink);

// Does nothing unless operators are being observed.
void ReportRead(c10::TensorImpl& tensor, const char* name);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_ACCESSES_H_
