// Tells a sync on every step from an occasional one, without knowing the program's loops.
#ifndef DEVGUARD_GUARD_TRANSFERS_STEP_COUNTER_H_
#define DEVGUARD_GUARD_TRANSFERS_STEP_COUNTER_H_

#include <atomic>
#include <cstdint>

#include "guard/base/sites.h"

namespace devguard {

// Threads may race on these counters. That only loses a count, so they use no locked instructions.
class alignas(64) StepCounter {
 public:
  // An operator has run. All operators below one call of the user's count once.
  void OnWork(ExpressionId expression, bool direct) {
    Set(operators_, Get(operators_) + 1);
    if (!direct && expression == Get(latest_)) return;
    Set(latest_, expression);
    Set(work_, Get(work_) + 1);
    // The first expression after a sync marks the start of a lap.
    if (expression == Get(marker_)) Set(laps_, Get(laps_) + 1);
    if (Get(wants_marker_) == 0) return;
    Set(marker_, expression);
    Set(wants_marker_, 0);
  }
  void OnBackward() {
    Set(laps_, Get(laps_) + 1);
    Set(backward_passes_, Get(backward_passes_) + 1);
  }
  void OnSync(ExpressionId expression) {
    Set(wants_marker_, 1);
    Set(latest_, expression);
  }
  // The host or a stream may have waited for something. The count stays odd, and so is never 0.
  void OnWait(ExpressionId expression) {
    Set(waits_, Get(waits_) + 2);
    Set(latest_waiter_, expression);
  }
  // A wait for the default stream or the whole device has reported no error.
  void OnCleanSync() { Set(clean_syncs_, Get(clean_syncs_) + 1); }

  // The alarm is for work that is too costly to do on each operator. New code of the user's may
  // begin a new phase of the program, so it brings the alarm forward, to `soonest` operators.
  void SetAlarm(uint32_t operators, uint32_t soonest) {
    Set(alarm_, Get(operators_) + operators);
    Set(soonest_, soonest);
  }
  bool AlarmIsDue() const { return static_cast<int32_t>(Get(operators_) - Get(alarm_)) >= 0; }
  void OnNewCode() {
    Set(phase_start_, Get(operators_));
    if (static_cast<int32_t>(Get(alarm_) - Get(operators_) - Get(soonest_)) > 0)
      SetAlarm(Get(soonest_), Get(soonest_));
  }

  uint32_t clean_syncs() const { return Get(clean_syncs_); }
  uint16_t waits() const { return Get(waits_); }
  ExpressionId latest_waiter() const { return Get(latest_waiter_); }
  uint32_t phase() const { return Get(phase_start_); }
  uint32_t operators_in_phase() const { return Get(operators_) - Get(phase_start_); }
  uint32_t operators() const { return Get(operators_); }
  uint32_t backward_passes() const { return Get(backward_passes_); }
  uint32_t work() const { return Get(work_); }
  uint32_t laps() const { return Get(laps_); }

 private:
  using Word = std::atomic<uint32_t>;
  static uint32_t Get(const Word& word) { return word.load(std::memory_order_relaxed); }
  static void Set(Word& word, uint32_t value) { word.store(value, std::memory_order_relaxed); }

  Word latest_ = kNowhere;
  Word marker_ = kNowhere;
  Word wants_marker_ = 1;
  Word operators_ = 0;
  Word backward_passes_ = 0;
  Word work_ = 0;
  Word laps_ = 0;
  Word clean_syncs_ = 0;
  Word alarm_ = 16;
  Word soonest_ = 16;
  Word phase_start_ = 0;
  Word waits_ = 1;
  Word latest_waiter_ = kNowhere;
};

inline constinit StepCounter step_counter;

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_STEP_COUNTER_H_
