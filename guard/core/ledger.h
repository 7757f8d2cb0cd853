// The running costs of each expression.
#ifndef DEVGUARD_GUARD_CORE_LEDGER_H_
#define DEVGUARD_GUARD_CORE_LEDGER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

#include "absl/container/node_hash_map.h"
#include "guard/core/costs.h"
#include "guard/core/sameness.h"

namespace devguard {

// Thread-safe. Takes no other lock while it holds its own, so CUPTI callbacks may call it.
class Ledger {
 public:
  // Its address never changes.
  struct Row : SpotCosts {
    Sameness uploads;  // Used without the lock, since hashing a large upload takes long.
    // The pace at the latest sync.
    uint32_t work_seen = 0;
    uint32_t laps_seen = 0;
    // Added without the lock, since the end of a wait is when the program can least spare time.
    std::atomic<int64_t> waited_ns = 0;
  };

  template <typename Change>
  void Update(SpotId spot, const Change& change) {
    const std::lock_guard lock(mutex_);
    Recent& recent = recent_[spot % recent_.size()];
    if (recent.row == nullptr || recent.spot != spot) [[unlikely]]
      recent = {spot, RowOf(spot)};
    change(*recent.row);
  }

  CostTable Snapshot() const {
    CostTable table;
    const std::lock_guard lock(mutex_);
    for (const auto& [spot, row] : rows_) {
      (table[spot] = row).of(TransferKind::kSync).blocked_ns += row.waited_ns;
    }
    return table;
  }

 private:
  // Inline, since a call into the C library would cost more than the sums that it guards.
  class SpinLock {
   public:
    void lock() {
      while (taken_.exchange(true, std::memory_order_acquire))
        [[unlikely]] std::this_thread::yield();
    }
    void unlock() { taken_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> taken_ = false;
  };

  struct Recent {
    SpotId spot = kNowhere;
    Row* row = nullptr;
  };

  [[gnu::noinline]] Row* RowOf(SpotId spot) { return &rows_[spot]; }

  mutable SpinLock mutex_;
  std::array<Recent, 32> recent_;  // A step has few lines that copy, and they spare it the hashing.
  absl::node_hash_map<SpotId, Row> rows_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_LEDGER_H_
