#include "guard/transfers/lost_time.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

constexpr int64_t kMillisecond = 1'000'000;

class LostTimeTest : public testing::Test {
 protected:
  double LostMilliseconds() const { return static_cast<double>(lost_) / kMillisecond; }

  LostTime estimate_;
  std::atomic<int64_t> lost_ = 0;
};

TEST_F(LostTimeTest, ALongWaitLosesLittleIfTheGpuSoonGetsWork) {
  estimate_.OnStall({0, 100 * kMillisecond}, 0, lost_);
  estimate_.EndIdling(101 * kMillisecond);
  EXPECT_NEAR(LostMilliseconds(), 1, 0.1);
}

TEST_F(LostTimeTest, NoMoreIsLostThanWasWaited) {
  estimate_.OnStall({0, 2 * kMillisecond}, 0, lost_);
  estimate_.EndIdling(100 * kMillisecond);
  EXPECT_EQ(lost_, 2 * kMillisecond);
}

TEST_F(LostTimeTest, AWaitForAnIdleGpuLosesOnlyItself) {
  estimate_.OnStall({0, 10'000}, 0, lost_);
  estimate_.EndIdling(100 * kMillisecond);
  EXPECT_EQ(lost_, 10'000);
}

TEST_F(LostTimeTest, ACopyLosesItsTimeOnTheBus) {
  estimate_.OnStall({0, 100 * kMillisecond, CopyTime(80'000'000, false)}, 0, lost_);
  EXPECT_NEAR(LostMilliseconds(), 10, 0.1);
}

TEST_F(LostTimeTest, IdleTimeAfterAQuickSecondReadGoesToTheFirst) {
  std::atomic<int64_t> second = 0;
  estimate_.OnStall({0, 50 * kMillisecond}, 0, lost_);
  estimate_.EndIdling(50 * kMillisecond);
  estimate_.OnStall({51 * kMillisecond, 51 * kMillisecond + 10'000}, 2, second);
  estimate_.EndIdling(71 * kMillisecond);
  EXPECT_NEAR(LostMilliseconds(), 20, 0.1);
  EXPECT_EQ(second, 10'000);

  // After much other work, the first wait no longer matters.
  estimate_.OnStall({80 * kMillisecond, 80 * kMillisecond + 10'000}, 100, second);
  estimate_.EndIdling(99 * kMillisecond);
  EXPECT_NEAR(LostMilliseconds(), 20, 0.1);
}

}  // namespace
}  // namespace devguard
