#include "guard/fix/speedup.h"

#include <gtest/gtest.h>

#include <random>

namespace devguard {
namespace {

TEST(Speedup, ASteadyGainWinsAlsoOnAMachineThatDrifts) {
  const Speedup speedup = CompareTimes({1.2, 2.42, 3.57}, {1, 2, 3});
  EXPECT_TRUE(speedup.wins && speedup.is_settled);
  EXPECT_NEAR(speedup.median, 1.2, 1e-9);
  EXPECT_NEAR(speedup.lowest, 1.19, 1e-9);
  EXPECT_NEAR(speedup.highest, 1.21, 1e-9);
}

TEST(Speedup, TwoPairsProveNothing) {
  const Speedup speedup = CompareTimes({2, 2}, {1, 1});
  EXPECT_FALSE(speedup.wins || speedup.is_settled);
}

TEST(Speedup, AGainWithinTheNoiseGetsMoreRunsAndThenLoses) {
  EXPECT_FALSE(CompareTimes({1.2, 0.99, 1.1}, {1, 1, 1}).is_settled);
  const Speedup speedup = CompareTimes({1.2, 0.99, 1.1, 0.9, 1.1}, {1, 1, 1, 1, 1});
  EXPECT_TRUE(speedup.is_settled);
  EXPECT_FALSE(speedup.wins);
}

TEST(Speedup, ALossOrATinyGainIsSettledAtOnce) {
  for (const double before : {0.9, 1.002}) {
    const Speedup speedup = CompareTimes({before, before, before}, {1, 1, 1});
    EXPECT_TRUE(speedup.is_settled);
    EXPECT_FALSE(speedup.wins);
  }
}

TEST(Speedup, AnIdleEditWinsAtNoneOfItsChancesMoreOftenThanPromised) {
  constexpr int kTrials = 20000;
  std::mt19937 random(0);
  std::lognormal_distribution<double> seconds(0, 0.2);
  int wins = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<double> before, after;
    bool has_won = false;
    while (!has_won && before.size() < kMaxTimedPairs) {
      before.push_back(seconds(random));
      after.push_back(seconds(random));
      has_won = CompareTimes(before, after).wins;
    }
    wins += has_won ? 1 : 0;
  }
  EXPECT_LT(wins, 0.025 * kTrials);
  EXPECT_GT(wins, 0.015 * kTrials);
}

TEST(EditGains, GainsThatHideInTheNoiseWinTogether) {
  const EditGains edits = MeasureEdits({{1.20, 1.22, 1.19, 1.21, 1.20},
                                        {1.21, 1.04, 1.14, 1.20, 1.09},
                                        {1.00, 1.10, 1.15, 0.99, 1.08},
                                        {1.01, 1.00, 0.99, 1.00, 1.01}});
  for (const Speedup& alone : edits.alone) EXPECT_FALSE(alone.wins);
  EXPECT_EQ(edits.group, (std::vector<size_t>{0, 1, 2}));
  EXPECT_NEAR(edits.together.median, 1.19 / 0.99, 1e-9);
  EXPECT_TRUE(edits.is_settled);
}

TEST(EditGains, TheGroupLeavesOutWinnersAndLosers) {
  const EditGains edits = MeasureEdits({{8, 8, 8}, {4, 4, 4}, {5, 2, 3}, {2, 2, 2}, {3, 3, 3}});
  EXPECT_TRUE(edits.alone[0].wins);
  EXPECT_EQ(edits.group, (std::vector<size_t>{1, 2}));
  EXPECT_NEAR(edits.together.median, 2, 1e-9);
}

TEST(EditGains, AWinnerCarriesNoDoubtfulEdit) {
  EXPECT_TRUE(MeasureEdits({{8, 8, 8}, {4, 4, 4}, {5, 2, 3}}).group.empty());
}

TEST(EditGains, OneLuckyRunDoesNotPutAnEditInTheGroup) {
  EXPECT_TRUE(MeasureEdits({{10, 10, 10}, {10.5, 10.5, 8}, {9, 9, 9}}).group.empty());
}

TEST(EditGains, ADoubtfulGroupGetsMoreRuns) {
  const EditGains edits = MeasureEdits({{4, 4, 4}, {8, 1, 3}, {2, 3.9, 2}});
  for (const Speedup& alone : edits.alone) EXPECT_TRUE(alone.is_settled);
  EXPECT_FALSE(edits.is_settled);
  EXPECT_TRUE(edits.group.empty());
  EXPECT_FALSE(MeasureEdits({{}, {}}).is_settled);
}

}  // namespace
}  // namespace devguard
