#include "guard/core/ledger.h"

#include <map>
#include <string>
#include <tuple>

namespace devguard {

const char* TransferKindName(TransferKind kind) {
  constexpr const char* kNames[] = {"h2d", "d2h", "d2d", "p2p", "sync"};
  return kNames[static_cast<int>(kind)];
}

BlockedTime& Ledger::Record(SpotId spot, const TransferEvent& event) {
  const std::lock_guard lock(mutex_);
  Totals& totals = totals_[uint64_t{spot} << 8 | static_cast<uint64_t>(event.kind)];
  ++totals.count;
  totals.bytes += event.bytes;
  totals.timed |= event.blocked_ns.has_value();
  if (event.blocked_ns > 0)
    totals.blocked_ns.fetch_add(*event.blocked_ns, std::memory_order_relaxed);
  return totals.blocked_ns;
}

std::vector<Transfer> Ledger::Snapshot(const SiteTable& sites) const {
  std::vector<std::pair<SpotId, Transfer>> by_spot;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, totals] : totals_) {
      Transfer row{{}, static_cast<TransferKind>(key & 0xFF), totals.count, totals.bytes};
      if (totals.timed) row.blocked_seconds = static_cast<double>(totals.blocked_ns) / 1e9;
      by_spot.emplace_back(key >> 8, row);
    }
  }
  std::map<std::tuple<std::string, int, std::string, TransferKind>, Transfer> by_line;
  for (const auto& [spot, part] : by_spot) {
    const Site& site = sites.SiteOf(spot);
    Transfer& row = by_line
                        .try_emplace({site.file, site.line, site.function, part.kind},
                                     Transfer{site, part.kind})
                        .first->second;
    row.count += part.count;
    row.bytes += part.bytes;
    if (part.blocked_seconds)
      row.blocked_seconds = row.blocked_seconds.value_or(0) + *part.blocked_seconds;
  }
  std::vector<Transfer> transfers;
  transfers.reserve(by_line.size());
  for (auto& [key, row] : by_line) transfers.push_back(std::move(row));
  return transfers;
}

}  // namespace devguard
