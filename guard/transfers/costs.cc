#include "guard/transfers/costs.h"

#include <algorithm>
#include <bit>

namespace devguard {
namespace {

// A line that has run less often is taken for set-up.
constexpr int64_t kRunsOfLoop = 4;

// Time is lost by waiting, so a blocking copy's loss is booked with its sync.
void SetTimes(const Costs::Transfers& sums, TransferKind kind, auto& row) {
  if (sums.timed == 0) return;
  row.blocked_seconds = Seconds(sums.blocked_ns);
  if (kind == TransferKind::kSync) row.lost_seconds = Seconds(sums.lost_ns);
}

}  // namespace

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

std::vector<Transfer> TransfersByLine(const CostTable& table, const SiteTable& sites,
                                      int64_t steps) {
  struct Line {
    Costs total;
    std::map<Site, Costs> inside;
    std::array<int64_t, kTransferKinds> most_runs{};
    int64_t most_steps = 0;
  };
  std::map<Site, Line> lines;
  for (const auto& [expression, costs] : table) {
    Line& line = lines[sites.SiteOf(expression)];
    line.total.Add(costs);
    if (const Site* inside = sites.InsideOf(expression)) line.inside[*inside].Add(costs);
    for (int kind = 0; kind < kTransferKinds; ++kind) {
      line.most_runs[kind] = std::max(line.most_runs[kind], costs.transfers[kind].runs);
      line.most_steps = std::max(line.most_steps, costs.transfers[kind].steps);
    }
  }
  std::vector<Transfer> rows;
  for (const auto& [site, line] : lines) {
    for (int number = 0; number < kTransferKinds; ++number) {
      const auto kind = static_cast<TransferKind>(number);
      const Costs::Transfers& sums = line.total.of(kind);
      if (sums.count <= 0) continue;
      Transfer& row = rows.emplace_back(Transfer{site, kind, sums.count, sums.bytes});
      SetTimes(sums, kind, row);
      row.in_loop = line.most_runs[number] >= kRunsOfLoop;
      if (steps >= kRunsOfLoop) row.in_training = line.most_steps > 1;
      if (sums.timed_on_gpu > 0) row.gpu_seconds = Seconds(sums.gpu_ns);
      if (const Costs::Stalls& stalls = line.total.stalls;
          kind == TransferKind::kSync && stalls.count > 0) {
        row.kernel_wait_seconds = Seconds(stalls.kernel_wait_ns);
        row.copy_seconds = Seconds(stalls.copy_ns);
        row.idle_seconds = Seconds(stalls.idle_ns);
      }
      for (const auto& [inside, costs] : line.inside) {
        const Costs::Transfers& part = costs.of(kind);
        if (part.count > 0)
          SetTimes(part, kind,
                   row.inside.emplace_back(LibraryLine{inside, part.count, part.bytes}));
      }
    }
  }
  return rows;
}

}  // namespace devguard
