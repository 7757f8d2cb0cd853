#include "guard/history/cut.h"

#include <gtest/gtest.h>

#include <random>

namespace devguard {
namespace {

int64_t PriceOf(const std::vector<bool>& on_cpu, const std::vector<Arc>& arcs) {
  int64_t total = 0;
  for (const auto& [from, to, price] : arcs) total += on_cpu[from] && !on_cpu[to] ? price : 0;
  return total;
}

TEST(MinimumCut, IsAsCheapAsTheBestOfAllCuts) {
  constexpr int kVertices = 8;
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): it has to repeat.
  for (int round = 0; round < 200; ++round) {
    std::vector<Arc> arcs(20);
    for (Arc& arc : arcs) arc = {random() % kVertices, random() % kVertices, random() % 10};
    int64_t best = INT64_MAX;
    for (int sides = 0; sides < 1 << (kVertices - 2); ++sides) {
      std::vector<bool> on_cpu = {true, false};
      for (int i = 0; i < kVertices - 2; ++i) on_cpu.push_back((sides >> i & 1) != 0);
      best = std::min(best, PriceOf(on_cpu, arcs));
    }
    ASSERT_EQ(PriceOf(MinimumCut(kVertices, arcs), arcs), best);
  }
}

TEST(MinimumCut, OfEqualCutsTakesTheEarliest) {
  EXPECT_EQ(MinimumCut(4, {{0, 2, 5}, {2, 3, 5}, {3, 1, 5}}),
            (std::vector{true, false, false, false}));
}

}  // namespace
}  // namespace devguard
