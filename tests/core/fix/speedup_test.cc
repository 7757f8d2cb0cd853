#include "guard/fix/speedup.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace devguard
