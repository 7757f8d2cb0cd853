// Tells a sync on every step from an occasional one, without knowing the program's loops.
#ifndef DEVGUARD_GUARD_CORE_PACE_H_
#define DEVGUARD_GUARD_CORE_PACE_H_

#include <atomic>
#include <cstdint>

#include "guard/core/sites.h"

namespace devguard {

// Writers may race. That loses a count and nothing else, so none pays for a locked instruction.
class Pace {
 public:
  // An operator has run. All operators below one call of the user's count once.
  void OnWork(SpotId spot, bool direct) {
    if (!direct && spot == Get(latest_)) return;
    Set(latest_, spot);
    Set(work_, Get(work_) + 1);
    // The first expression after a sync marks the start of a lap.
    if (spot == Get(marker_)) Set(laps_, Get(laps_) + 1);
    if (Get(wants_marker_) == 0) return;
    Set(marker_, spot);
    Set(wants_marker_, 0);
  }
  void OnBackward() { Set(laps_, Get(laps_) + 1); }
  void OnSync(SpotId spot) {
    Set(wants_marker_, 1);
    Set(latest_, spot);
  }

  uint32_t work() const { return Get(work_); }
  uint32_t laps() const { return Get(laps_); }

 private:
  using Word = std::atomic<uint32_t>;
  static uint32_t Get(const Word& word) { return word.load(std::memory_order_relaxed); }
  static void Set(Word& word, uint32_t value) { word.store(value, std::memory_order_relaxed); }

  Word latest_ = kNowhere;
  Word marker_ = kNowhere;
  Word wants_marker_ = 1;
  Word work_ = 0;
  Word laps_ = 0;
};

inline constinit Pace pace;

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_PACE_H_
