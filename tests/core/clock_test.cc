#include "guard/core/clock.h"

#include <gtest/gtest.h>

#include <thread>

namespace devguard {
namespace {

TEST(QuickClock, LiesBetweenTwoReadingsOfTheKernels) {
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  QuickClock::Calibrate(false);
  constexpr int64_t kSlackNs = 100'000'000;
  const int64_t before = NowNs();
  const int64_t quick = QuickClock::NowNs();
  EXPECT_GT(quick, before - kSlackNs);
  EXPECT_LT(quick, NowNs() + kSlackNs);
}

}  // namespace
}  // namespace devguard
