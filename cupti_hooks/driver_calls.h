// Turns CUDA driver callbacks into transfer events. The runtime API, and so torch, CuPy and JAX,
// all end in these calls.
#ifndef DEVGUARD_CUPTI_HOOKS_DRIVER_CALLS_H_
#define DEVGUARD_CUPTI_HOOKS_DRIVER_CALLS_H_

#include <cupti_callbacks.h>

#include <vector>

#include "absl/strings/string_view.h"
#include "guard/core/ledger.h"

namespace devguard {

// Called on the thread that made the CUDA call, perhaps without the GIL. Must not call CUDA.
struct TransferListener {
  BlockedTime* (*record)(const TransferEvent& event);  // Null if nothing was recorded.
  void (*note_gap)(absl::string_view reason);
};

std::vector<CUpti_CallbackId> WatchedDriverCalls();

// Takes both the entry and the exit of a call.
void OnDriverCall(CUpti_CallbackId id, const CUpti_CallbackData& call,
                  const TransferListener& listener);

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_DRIVER_CALLS_H_
