// Finds the lines whose live tensors keep getting more, or larger. Samples fall anywhere within a
// step, so a line counts as rising until it has given back half of what it gained.
#ifndef DEVGUARD_GUARD_MEMORY_GROWTH_H_
#define DEVGUARD_GUARD_MEMORY_GROWTH_H_

#include <optional>
#include <utility>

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

// Follows lines whose growth has been reported. A store that has filled up, such as a dict with an
// entry for each class, stays level while its lines go on making tensors.
class Plateau {
 public:
  // `operators` is the step counter's reading, and `rise` is how many of them the growth has taken.
  Plateau(MemoryByOrigin lines, uint32_t operators, uint32_t rise)
      : lines_(std::move(lines)), rise_(rise), risen_at_(operators) {}

  // Returns whether the growth has stopped, as of now.
  bool Observe(const MemoryByOrigin& now, uint32_t operators);
  int64_t bytes() const { return highest_; }

 private:
  MemoryByOrigin lines_;
  int64_t rise_;
  uint32_t risen_at_;
  int64_t highest_ = 0;
  size_t identity_ = 0;
  int turnovers_ = 0;  // Since the latest rise.
  bool was_emptied_ = false;
  bool has_stopped_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_MEMORY_GROWTH_H_
