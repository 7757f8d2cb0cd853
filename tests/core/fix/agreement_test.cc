#include "guard/fix/agreement.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

namespace devguard {
namespace {

template <typename Number = double>
Sample SampleOf(const std::vector<Number>& all, int64_t count = INT64_MAX) {
  const auto size = static_cast<int64_t>(all.size());
  std::vector<Number> picked = count < size ? std::vector<Number>{} : all;
  for (const int64_t position : SamplePositions(size, count < size ? count : 0))
    picked.push_back(all[position]);
  return {.size = size,
          .precision = std::is_integral_v<Number> ? 0 : 1e-3,
          .elements = {reinterpret_cast<const char*>(picked.data()), 8 * picked.size()}};
}

bool Agree(const Sample& a, const Sample& b) { return !FindMismatch({a}, {b}); }

TEST(Agreement, AllowsRoundingAndNothingMore) {
  EXPECT_TRUE(Agree(SampleOf({NAN, INFINITY, 0.5, 1e-8}), SampleOf({NAN, INFINITY, 0.5001, 1e-8})));
  EXPECT_TRUE(Agree(SampleOf({1, 2, 1e-7}), SampleOf({1, 2, -1e-7})));
  EXPECT_FALSE(Agree(SampleOf({1e-9, 2e-9}), SampleOf({0, 0})));
  EXPECT_FALSE(Agree(SampleOf({-1e9, 1, 2}), SampleOf({-1e9, 2, 1})));
  EXPECT_FALSE(Agree(SampleOf({INFINITY}), SampleOf({1e300})));
}

TEST(Agreement, IntegersAreExactAndStayIntegers) {
  constexpr int64_t kLarge = int64_t{1} << 60;
  EXPECT_FALSE(Agree(SampleOf<int64_t>({kLarge}), SampleOf<int64_t>({kLarge + 1})));
  EXPECT_FALSE(Agree(SampleOf<int64_t>({0}), SampleOf({0.0})));
}

TEST(Agreement, NamesTheElementAndBothValues) {
  const Mismatch mismatch =
      FindMismatch({SampleOf({7}), SampleOf({1, 0.5})}, {SampleOf({7}), SampleOf({1, 1})})
          .value_or(Mismatch{});
  EXPECT_EQ(std::tie(mismatch.index, mismatch.position, mismatch.expected, mismatch.found),
            std::make_tuple(1U, 1, "0.5", "1.0"));
}

TEST(Agreement, SamplesOfAnySizeMeetAtTheSamePositions) {
  std::vector<double> ramp(1000);
  for (size_t i = 0; i < ramp.size(); ++i) ramp[i] = std::exp(static_cast<double>(i) / 100);
  EXPECT_TRUE(Agree(SampleOf(ramp), SampleOf(ramp, 10)));
  EXPECT_TRUE(Agree(SampleOf(ramp, 100), SampleOf(ramp, 10)));
  EXPECT_FALSE(Agree(SampleOf(ramp, 10), SampleOf<double>({ramp.rbegin(), ramp.rend()}, 10)));
  std::set<int64_t> columns;
  for (const int64_t position : SamplePositions(1 << 20, 64)) columns.insert(position % 64);
  EXPECT_EQ(columns.size(), 64);
}

TEST(Agreement, AChecksumShowsAChangeBetweenThePositions) {
  Sample before = SampleOf(std::vector<double>(100, 1), 4);
  Sample after = before;
  Sample rounded = SampleOf(std::vector<double>(100, 1.0001), 4);
  before.checksum = 1;
  after.checksum = rounded.checksum = 2;
  EXPECT_FALSE(Agree(before, after));
  EXPECT_TRUE(Agree(before, rounded));
}

TEST(Agreement, OtherPiecesMustHoldTheSameElements) {
  const Sample one = SampleOf({1});
  const Sample two = SampleOf({2});
  EXPECT_TRUE(AgreeInOtherPieces({one, two}, {SampleOf({1, 2})}));
  EXPECT_TRUE(AgreeInOtherPieces({one, two}, {one, two, one, two}));
  EXPECT_TRUE(AgreeInOtherPieces({one, two}, {one, one, one, two}));
  EXPECT_FALSE(AgreeInOtherPieces({one}, {one, two}));
  EXPECT_FALSE(AgreeInOtherPieces({two, one}, {SampleOf({1, 2})}));
  EXPECT_FALSE(AgreeInOtherPieces({one}, std::vector(1000, one)));
  EXPECT_FALSE(AgreeInOtherPieces({}, {one}));
}

}  // namespace
}  // namespace devguard
