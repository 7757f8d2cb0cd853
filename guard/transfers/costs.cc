#include "guard/transfers/costs.h"

#include <bit>
#include <string>
#include <tuple>

namespace devguard {

int64_t Costs::blocked_ns() const {
  int64_t total = 0;
  for (const Transfers& kind : transfers) total += kind.blocked_ns;
  return total;
}

void Costs::Add(const Costs& other, int sign) {
  using Words = std::array<int64_t, sizeof(Costs) / sizeof(int64_t)>;
  auto sums = std::bit_cast<Words>(*this);
  const auto terms = std::bit_cast<Words>(other);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += sign * terms[i];
  *this = std::bit_cast<Costs>(sums);
}

CostTable Since(CostTable now, const CostTable& earlier) {
  for (auto& [expression, costs] : now) {
    if (const auto before = earlier.find(expression); before != earlier.end())
      costs.Add(before->second, -1);
  }
  return now;
}

const char* TransferKindName(TransferKind kind) {
  constexpr const char* kNames[] = {"h2d", "d2h", "d2d", "p2p", "sync"};
  return kNames[static_cast<int>(kind)];
}

std::vector<Transfer> TransfersByLine(const CostTable& table, const SiteTable& sites) {
  std::map<Site, Costs> lines;
  for (const auto& [expression, costs] : table) lines[sites.SiteOf(expression)].Add(costs);
  std::vector<Transfer> rows;
  for (const auto& [site, costs] : lines) {
    for (int kind = 0; kind < kTransferKinds; ++kind) {
      const Costs::Transfers& sums = costs.transfers[kind];
      if (sums.count <= 0) continue;
      Transfer row{site, static_cast<TransferKind>(kind), sums.count, sums.bytes};
      if (sums.timed > 0) row.blocked_seconds = Seconds(sums.blocked_ns);
      if (sums.timed_on_gpu > 0) row.gpu_seconds = Seconds(sums.gpu_ns);
      if (row.kind == TransferKind::kSync && costs.stalls.count > 0) {
        row.kernel_wait_seconds = Seconds(costs.stalls.kernel_wait_ns);
        row.copy_seconds = Seconds(costs.stalls.copy_ns);
        row.idle_seconds = Seconds(costs.stalls.idle_ns);
      }
      rows.push_back(std::move(row));
    }
  }
  return rows;
}

}  // namespace devguard
