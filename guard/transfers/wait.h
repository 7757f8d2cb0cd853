// A sync from its start to its end. The program can least spare time at the end, so the common end
// is inline, and the driver's callback reaches it without a call or a thread-local variable.
#ifndef DEVGUARD_GUARD_TRANSFERS_WAIT_H_
#define DEVGUARD_GUARD_TRANSFERS_WAIT_H_

#include <cstdint>

#include "guard/transfers/ledger.h"
#include "guard/transfers/lost_time.h"

namespace devguard {

class Timeline;

struct Wait {
  // Its address with a mark in the unused upper bits. A call that began under another subscriber
  // ends with that one's word, which must not be taken for an address.
  static constexpr uint64_t kMark = uint64_t{0xD6} << 56;
  uint64_t ToWord() { return reinterpret_cast<uintptr_t>(this) | kMark; }
  static Wait* FromWord(uint64_t word) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return (word ^ kMark) >> 48 == 0 ? reinterpret_cast<Wait*>(word ^ kMark) : nullptr;
  }

  // Only for a wait that has neither a timeline nor a lead to settle. Returns false, and does
  // nothing, if it took so long that the host may have waited for kernels.
  bool EndIfShort(int64_t now_ns) {
    const int64_t blocked_ns = now_ns - stall_begin_ns;
    if (row == nullptr || blocked_ns > LostTime::kRoundTripNs) return false;
    AddTime(row->waited_ns, now_ns - begin_ns);
    AddTime(row->lost_ns, blocked_ns);
    row = nullptr;
    return true;
  }

  Ledger::Row* row = nullptr;
  Timeline* timeline = nullptr;
  ExpressionId expression = kNowhere;
  int64_t begin_ns = 0;
  int64_t stall_begin_ns = 0;  // That of its copy, in which a pageable download does its waiting.
  int64_t copy_ns = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_WAIT_H_
