// GPU results that nothing has asked about yet. Most are freed within a step, and never need a full
// Origin.
#ifndef DEVGUARD_GUARD_HISTORY_RECENT_RESULTS_H_
#define DEVGUARD_GUARD_HISTORY_RECENT_RESULTS_H_

#include <array>
#include <cstdint>
#include <utility>

#include "guard/base/sites.h"

namespace devguard {

struct RecentResult {
  void* storage = nullptr;
  ExpressionId made = kNowhere;
  bool is_upload = false;
  int8_t gpu = 0;      // Of an upload.
  uint16_t waits = 0;  // StepCounter::waits(), if its call is known to have written all of it.
};

// A queue, oldest first.
class RecentResults {
 public:
  static constexpr uint32_t kCapacity = 512;

  uint32_t size() const { return end_ - begin_; }
  RecentResult& operator[](uint32_t index) { return slots_[(begin_ + index) % kCapacity]; }

  // There must be room.
  void Push(const RecentResult& result) { slots_[end_++ % kCapacity] = result; }
  RecentResult Pop() { return slots_[begin_++ % kCapacity]; }

  // The oldest entry moves into the freed slot.
  RecentResult Remove(uint32_t index) {
    std::swap((*this)[index], (*this)[0]);
    return Pop();
  }

 private:
  uint32_t begin_ = 0;
  uint32_t end_ = 0;
  std::array<RecentResult, kCapacity> slots_{};
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_RECENT_RESULTS_H_
