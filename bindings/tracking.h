// Records the origin of each call's result. This is the only work on the success path.
// Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_TRACKING_H_
#define DEVGUARD_BINDINGS_TRACKING_H_

#include "bindings/trampolines.h"
#include "guard/core/hints.h"
#include "guard/core/origins.h"

namespace devguard {

void StartTracking();

void Track(const Call& call, PyObject* result);

// For a tensor that devguard itself has moved in place.
void TrackRelocation(const Origin* before, Device source, PyObject* tensor, SpotId spot);

// Null for a storage that is older than the guard, or that no Python call made. The pointer lasts
// until the next call into torch.
Origin* FindOrigin(void* storage);

// A temporary made on the `fault` line is traced to the line that chose its device.
History HistoryOf(void* storage, SpotId fault);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_TRACKING_H_
