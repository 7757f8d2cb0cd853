// Wrappers for the functions of the CUDA runtime. Each describes its call as the driver call that
// the runtime makes of it, so the ledger gets the same events as from CUPTI.
//
// A wrapper runs on the calling thread, perhaps without the GIL, and does not throw.
#ifndef DEVGUARD_GUARD_IMPORT_SLOTS_RUNTIME_CALLS_H_
#define DEVGUARD_GUARD_IMPORT_SLOTS_RUNTIME_CALLS_H_

#include "absl/strings/string_view.h"
#include "cupti_hooks/driver_calls.h"
#include "guard/import_slots/wrapper.h"

namespace devguard {

// Null if the function has none.
const Wrapper* FindRuntimeWrapper(absl::string_view name);

// Outside of these two, the wrappers only pass their calls on. `listener` must outlive them.
void StartRuntimeCalls(const DriverListener& listener);
void StopRuntimeCalls();
bool RuntimeCallsAreReported();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_IMPORT_SLOTS_RUNTIME_CALLS_H_
