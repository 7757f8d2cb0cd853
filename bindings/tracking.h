// Records the origin of each call's result. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_TRACKING_H_
#define DEVGUARD_BINDINGS_TRACKING_H_

#include "bindings/frames.h"
#include "bindings/tensors.h"
#include "bindings/trampolines.h"
#include "guard/core/hints.h"
#include "guard/core/origins.h"
#include "guard/core/pace.h"

namespace devguard {

inline OriginTable* origins = nullptr;

void StartTracking();

void Track(const Call& call, PyObject* result);

// Most results are new on the GPU, views there, or written in place, and need no look at the
// arguments or in the table. Returns false for any other tensor.
[[gnu::always_inline]] inline bool TrackCommonResult(PyObject* self, PyObject* result,
                                                     const Caller& caller) {
  if (result != self) [[likely]] {
    const Sighting storage =
        Py_REFCNT(result) == 1 ? torch.api.watch_if_new(Unwrap(result)) : Sighting{};
    if (storage.made == nullptr) return storage.known;
    origins->Adopt({.storage = storage.made, .made = caller.spot});
  }
  pace.OnWork(caller.spot, caller.direct);
  return true;
}

// The same for .to() and its kin: a cast on the GPU, or an upload that no rule has an eye on.
bool TrackCommonCopy(const Hook& hook, PyObject* self, PyObject* result, const Caller& caller);

[[gnu::always_inline]] inline bool TrackIfCommon(const Hook& hook, PyObject* self, PyObject* result,
                                                 const Caller& caller) {
  return hook.copies ? result == self || TrackCommonCopy(hook, self, result, caller)
                     : TrackCommonResult(self, result, caller);
}

// For those that are left: a tensor on the CPU, another copy or a tuple.
void TrackOtherResult(const Call& call, PyObject* result, const Caller& caller);

// For a tensor that devguard itself has moved in place.
void TrackRelocation(const Origin* before, Device source, PyObject* tensor, SpotId spot);

// Null for a storage that is older than the guard, or that no Python call made. The pointer lasts
// until the next call into torch.
Origin* FindOrigin(const Place& place);

// A temporary made on the `fault` line is traced to the line that chose its device.
History HistoryOf(const Place& place, SpotId fault);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_TRACKING_H_
