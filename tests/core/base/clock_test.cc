#include "guard/base/clock.h"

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

TEST(QuickClock, AReadingOutlastsAChangeOfClock) {
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  for (const bool exact : {false, true}) {
    QuickClock::Calibrate(exact);
    const int64_t before = NowNs();
    const uint64_t reading = QuickClock::Read();
    const int64_t after = NowNs();
    QuickClock::Calibrate(!exact);
    EXPECT_GT(QuickClock::ToNs(reading), before - 5'000'000);
    EXPECT_LT(QuickClock::ToNs(reading), after + 5'000'000);
  }
}

}  // namespace
}  // namespace devguard
