// Copies and syncs, summed for each line.
#ifndef DEVGUARD_GUARD_CORE_LEDGER_H_
#define DEVGUARD_GUARD_CORE_LEDGER_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "guard/core/sites.h"
#include "guard/core/transfer_kind.h"

namespace devguard {

using BlockedTime = std::atomic<int64_t>;  // In nanoseconds.

// One copy or sync, from CUPTI or from the simulator.
struct TransferEvent {
  TransferKind kind{};
  int64_t bytes = 0;
  std::optional<int64_t> blocked_ns;  // Absent where nothing was timed.
};

struct Transfer {
  Site site;
  TransferKind kind{};
  int64_t count = 0;
  int64_t bytes = 0;
  std::optional<double> blocked_seconds;
};

const char* TransferKindName(TransferKind kind);

// Thread-safe. Takes no other lock while it holds its own, so CUPTI callbacks may call it.
class Ledger {
 public:
  // Returns the line's blocked time, to which a caller that has yet to wait can add.
  BlockedTime& Record(SpotId spot, const TransferEvent& event);

  // In the order of file, line and kind.
  std::vector<Transfer> Snapshot(const SiteTable& sites) const;

 private:
  struct Totals {
    int64_t count = 0;
    int64_t bytes = 0;
    bool timed = false;
    BlockedTime blocked_ns = 0;
  };

  mutable std::mutex mutex_;
  absl::node_hash_map<uint64_t, Totals> totals_;  // By spot and kind.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_LEDGER_H_
