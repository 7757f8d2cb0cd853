// How the data of a CPU tensor came about, as far as that makes uploading it wasteful.
#ifndef DEVGUARD_GUARD_HISTORY_LINEAGE_H_
#define DEVGUARD_GUARD_HISTORY_LINEAGE_H_

#include <cstdint>

#include "guard/base/sites.h"

namespace devguard {

struct Lineage {
  enum Kind : uint8_t { kData, kConstant, kWidened, kDownloaded };

  Kind kind = kData;
  uint8_t narrow_bytes = 0;  // The size of an element before it was widened.
  bool uploaded = false;
  ExpressionId cause = kNowhere;  // The factory, cast or download.
  int64_t build_ns = 0;           // Zero unless builds are being timed.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_LINEAGE_H_
