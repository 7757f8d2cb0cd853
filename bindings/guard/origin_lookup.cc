#include "bindings/guard/origin_lookup.h"

#include <algorithm>

#include "bindings/cpython/frames.h"
#include "guard/process/runtime.h"

namespace devguard {

void StartTracking() {
  origins = new OriginTable({torch.api.watch, torch.api.unwatch_if_dead, torch.api.unwatch});
}

[[gnu::hot]] Origin* FindOrigin(const Place& place) {
  if (origins == nullptr) return nullptr;
  return place.device.is_cpu() ? origins->FindOnHost(place.storage) : origins->Find(place.storage);
}

History HistoryOf(const Place& place, ExpressionId fault) {
  const Origin* origin = FindOrigin(place);
  if (origin == nullptr || origin->made == kNowhere) return {};
  const SiteTable& sites = Runtime::Get().sites();
  const bool temporary = origin->placed != kNowhere &&
                         sites.expression(origin->made).site == sites.expression(fault).site;
  const ExpressionId shown = temporary ? origin->placed : origin->made;
  // A thread that runs none of the user's code, such as a loader's, has only a library's line.
  if (KindOfFile(sites.SiteOf(shown).file) != CodeKind::kUser) return {};
  const bool moved =
      origin->moves &&
      std::any_of(origin->moves->begin(), origin->moves->end(),
                  [&](const Move& move) { return move.expression == shown && !move.discarded; });
  return {sites.SiteOf(shown), moved, origin->placed_by};
}

[[gnu::hot]] Origin& OriginFor(const Place& place) {
  Origin* origin = FindOrigin(place);
  return origin != nullptr ? *origin : origins->Insert(place.storage);
}

}  // namespace devguard
