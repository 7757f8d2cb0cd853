#include "bindings/guard/origin_lookup.h"

namespace devguard {

void StartTracking() {
  origins = new OriginTable({torch.api.watch, torch.api.unwatch_if_dead, torch.api.unwatch});
}

[[gnu::hot]] Origin* FindOrigin(const Place& place) {
  if (origins == nullptr) return nullptr;
  return place.device.is_cpu() ? origins->FindOnHost(place.storage) : origins->Find(place.storage);
}

[[gnu::hot]] Origin& OriginFor(const Place& place) {
  Origin* origin = FindOrigin(place);
  return origin != nullptr ? *origin : origins->Insert(place.storage);
}

}  // namespace devguard
