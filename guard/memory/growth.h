// Finds the lines whose live tensors keep getting more, or larger. Samples fall anywhere within a
// step, so a line counts as rising until it has given back half of what it gained.
#ifndef DEVGUARD_GUARD_MEMORY_GROWTH_H_
#define DEVGUARD_GUARD_MEMORY_GROWTH_H_

#include <optional>

#include "guard/memory/history.h"

namespace devguard {

enum class Rise : uint8_t { kMoreTensors, kLargerTensor };

struct Growth {
  Rise rise = Rise::kMoreTensors;
  MemoryByOrigin lines;  // With all of their live memory.
  int64_t passes = 0;    // The backward passes while they rose.
  int64_t bytes = 0;     // What they have gained.
};

class GrowthTracker {
 public:
  static constexpr int64_t kMinBytes = 32'000'000;
  static constexpr int64_t kMinTensors = 8;

  explicit GrowthTracker(Rise rise) : rise_(rise) {}

  // Returns growth that is worth a look at who holds it. The same lines come back only once they
  // have gained twice as much, or rise anew in another phase of the program. A larger tensor comes
  // as one line alone.
  std::optional<Growth> Observe(const MemoryByOrigin& now, int64_t passes, uint32_t phase);

 private:
  struct Trend {
    LiveMemory start;
    int64_t start_passes = 0;
    int64_t highest = 0;
    int rises = 0;
    int samples_since_rise = 0;
    bool was_returned = false;
  };
  struct Returned {
    int64_t bytes = 0;
    uint32_t phase = 0;
  };

  int64_t Level(const LiveMemory& live) const;
  // Returns whether the line has risen for long enough.
  bool Follow(Trend& trend, const LiveMemory& live, int64_t passes) const;

  const Rise rise_;
  absl::flat_hash_map<ExpressionId, Trend> trends_;
  absl::flat_hash_map<ExpressionId, Returned> returned_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_MEMORY_GROWTH_H_
