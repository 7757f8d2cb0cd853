#include "guard/ordering/graph_pools.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

// Graph 2 has its result on the second half of a temporary of graph 1.
class GraphPoolsTest : public testing::Test {
 protected:
  static constexpr PoolId kPool{0, 1};

  GraphPoolsTest() {
    pools.Add(1, kPool, {{{0, 100}}, {{50, 200}}});
    pools.Add(2, kPool, {{{100, 300}}});
  }
  GraphId Overwriter(AddressRange part = {100, 300}) const {
    return pools.OverwriterOf(*pools.BlockAt(100), part);
  }

  GraphPools pools;
};

TEST_F(GraphPoolsTest, OnlyALaterReplayOverwrites) {
  pools.OnReplay(1);
  EXPECT_EQ(Overwriter(), 0);
  pools.OnReplay(2);
  EXPECT_EQ(Overwriter(), 0);
  pools.OnReplay(1);
  EXPECT_EQ(Overwriter(), 1);
  EXPECT_EQ(Overwriter({200, 300}), 0);
}

TEST_F(GraphPoolsTest, AWriteThatWasOrMayHaveBeenMadeMendsIt) {
  pools.OnReplay(2), pools.OnReplay(1), pools.OnWrite(100);
  EXPECT_EQ(Overwriter(), 0);
  pools.OnReplay(1);
  EXPECT_EQ(Overwriter(), 1);
  pools.Forgive();
  EXPECT_EQ(Overwriter(), 0);
  pools.Exempt(100), pools.OnWrite(100), pools.OnReplay(1);
  EXPECT_EQ(Overwriter(), 0);
}

TEST_F(GraphPoolsTest, BlocksLastAsLongAsAnyGraphOfTheirPool) {
  pools.Remove(2);
  EXPECT_NE(pools.BlockAt(100), nullptr);
  pools.Remove(1);
  EXPECT_EQ(pools.BlockAt(100), nullptr);
  EXPECT_EQ(pools.GraphsIn(kPool), 0);
}

}  // namespace
}  // namespace devguard
