#include "guard/transfers/expected_copies.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

TEST(ExpectedCopies, MatchOnceByExactDirectionAndSize) {
  using enum TransferKind;
  ExpectedCopies expected;
  expected.Add(kHostToDevice, 16, 1);
  expected.Add(kHostToDevice, 16, 2);
  expected.Add(kDeviceToHost, 16 + (int64_t{1} << 32), 3);
  expected.Add(kDeviceToHost, 16 + (int64_t{1} << 38), 4);
  EXPECT_EQ(expected.Take(kDeviceToHost, 16), kNowhere);
  EXPECT_EQ(expected.Take(kDeviceToDevice, 16), kNowhere);
  EXPECT_EQ(expected.Take(kDeviceToHost, 16 + (int64_t{1} << 32)), 3);
  EXPECT_EQ(expected.Take(kHostToDevice, 16), 2);
  EXPECT_EQ(expected.Take(kHostToDevice, 16), 1);
  EXPECT_EQ(expected.Take(kHostToDevice, 16), kNowhere);
}

}  // namespace
}  // namespace devguard
