// The process's table of origins, and what can be asked of it. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_ORIGIN_LOOKUP_H_
#define DEVGUARD_BINDINGS_GUARD_ORIGIN_LOOKUP_H_

#include "bindings/guard/tensors.h"
#include "guard/history/origins.h"

namespace devguard {

inline OriginTable* origins = nullptr;

void StartTracking();

// Null for a storage that is older than the guard, or that no Python call made. The pointer lasts
// until the next call into torch.
Origin* FindOrigin(const Place& place);

// The same as FindOrigin, but adds an empty entry if there is none. The storage must not be null.
Origin& OriginFor(const Place& place);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_ORIGIN_LOOKUP_H_
