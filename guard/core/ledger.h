// The running costs of each expression.
#ifndef DEVGUARD_GUARD_CORE_LEDGER_H_
#define DEVGUARD_GUARD_CORE_LEDGER_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "absl/container/node_hash_map.h"
#include "guard/core/costs.h"
#include "guard/core/sameness.h"

namespace devguard {

// Thread-safe. Takes no other lock while it holds its own, so CUPTI callbacks may call it.
class Ledger {
 public:
  // Its address never changes.
  struct Row : SpotCosts {
    Sameness uploads;
    // The pace at the latest sync.
    uint32_t work_seen = 0;
    uint32_t laps_seen = 0;
    // Added without the lock, since the end of a wait is when the program can least spare time.
    std::atomic<int64_t> waited_ns = 0;
  };

  template <typename Change>
  void Update(SpotId spot, const Change& change) {
    const std::lock_guard lock(mutex_);
    change(rows_[spot]);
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
  mutable std::mutex mutex_;
  absl::node_hash_map<SpotId, Row> rows_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_LEDGER_H_
