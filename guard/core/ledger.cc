#include "guard/core/ledger.h"

#include <map>
#include <string>
#include <tuple>

namespace devguard {

const char* TransferKindName(TransferKind kind) {
  constexpr const char* kNames[] = {"h2d", "d2h", "d2d", "p2p", "sync"};
  return kNames[static_cast<int>(kind)];
}

void Ledger::Totals::Add(const Totals& other) {
  count += other.count;
  bytes += other.bytes;
  if (other.blocked_ns) blocked_ns = blocked_ns.value_or(0) + *other.blocked_ns;
}

void Ledger::Record(SpotId spot, const TransferEvent& event) {
  const std::lock_guard lock(mutex_);
  totals_[{spot, event.kind}].Add({1, event.bytes, event.blocked_ns});
}

std::vector<Transfer> Ledger::Snapshot(const SiteTable& sites) const {
  const auto by_spot = [this] {
    const std::lock_guard lock(mutex_);
    return totals_;
  }();
  std::map<std::tuple<std::string, int, std::string, TransferKind>, Totals> by_line;
  for (const auto& [key, totals] : by_spot) {
    const Site& site = sites.SiteOf(key.first);
    by_line[{site.file, site.line, site.function, key.second}].Add(totals);
  }
  std::vector<Transfer> transfers;
  for (const auto& [key, totals] : by_line) {
    const auto& [file, line, function, kind] = key;
    transfers.push_back({{file, line, function}, kind, totals.count, totals.bytes, std::nullopt});
    if (totals.blocked_ns) {
      transfers.back().blocked_seconds = static_cast<double>(*totals.blocked_ns) / 1e9;
    }
  }
  return transfers;
}

}  // namespace devguard
