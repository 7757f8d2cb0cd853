// Recognizes code that copies or waits without going through a wrapper.
#ifndef DEVGUARD_GUARD_IMPORT_SLOTS_UNSEEN_CALLS_H_
#define DEVGUARD_GUARD_IMPORT_SLOTS_UNSEEN_CALLS_H_

#include "absl/strings/string_view.h"
#include "guard/import_slots/loaded_library.h"

namespace devguard {

// Whether the ledger has to see the calls of this function of the runtime, the driver or nvJPEG.
bool MattersToLedger(absl::string_view function);

bool LaunchesKernels(absl::string_view function);

// Whether this is a part of CUDA that torch or torchvision loads, or a profiler. Having one loaded
// leaves no gap in the ledger. Calls into cuSOLVER and nvJPEG do, and their wrappers report it.
bool ComesWithCuda(absl::string_view path);

// These are too large to search, and wait only through their slots.
bool IsPartOfTorch(absl::string_view path);

// Whether it has a runtime of its own, or looks up CUDA's functions by name.
bool FindsCudaItself(const LoadedLibrary& library);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_IMPORT_SLOTS_UNSEEN_CALLS_H_
