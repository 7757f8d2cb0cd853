// What a message can say about where a tensor came from.
#ifndef DEVGUARD_GUARD_ORIGINS_HISTORY_H_
#define DEVGUARD_GUARD_ORIGINS_HISTORY_H_

#include <optional>
#include <string>

#include "guard/base/sites.h"

namespace devguard {

// What the origin table knows of a tensor.
struct History {
  std::optional<Site> made;
  bool moved = false;  // `made` is a copy from another device.
  std::string placed_by;
};

// "It was made at model.py:9", or empty if that is not known.
std::string Provenance(const History& history);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORIGINS_HISTORY_H_
