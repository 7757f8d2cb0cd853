#include "guard/asserts/known_values.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace devguard {
namespace {

TEST(ValueRange, AgreesWithALookAtEachElement) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto draw = [&] { return static_cast<int>(random() % 9) - 4; };
  for (int round = 0; round < 5000; ++round) {
    std::vector<Whole> values(1 + random() % 4);
    for (Whole& value : values) value = draw();
    const Elements elements{values.data(), std::ssize(values)};
    const Bounds bounds{-1, 2, static_cast<double>(draw()), round % 2 == 0};
    ASSERT_EQ(ValueRange::Of(elements).IsInside(bounds), !FindOutOfBounds(elements, bounds))
        << round;
  }
}

TEST(FindOutOfBounds, FollowsStridesAndKeepsLargeNumbersExact) {
  const Whole values[] = {0, 1, (1LL << 60) + 1, 0, 7, 0};
  const Elements transposed{values, 6, ElementType::kInt64, false, 2, {3, 2}, {1, 3}};
  const Sighting sighting = FindOutOfBounds(transposed, {0, 9}).value_or(Sighting{});
  EXPECT_EQ(std::tuple(sighting.first, sighting.last, sighting.exact), std::tuple(4, 4, values[2]));
}

TEST(ValueAt, WidensHalvesExactly) {
  const uint16_t bits[] = {0x3C00, 0xC100, 0x0001, 0x7C00, 0x7E00};
  const Elements halves{bits, 5, ElementType::kFloat16};
  EXPECT_EQ(std::tuple(ValueAt(halves, 0), ValueAt(halves, 1), ValueAt(halves, 2)),
            std::tuple(1, -2.5, 0x1p-24));
  EXPECT_TRUE(std::isinf(ValueAt(halves, 3)));
  EXPECT_FALSE(ValueRange::Of(halves).IsInside({-INFINITY, INFINITY}));
}

TEST(KnownValues, ALookCoversItsOwnPartAndWiderBounds) {
  KnownValues known(0, ElementType::kInt64);
  known.NoteLook({80, 160}, {0, 9});
  EXPECT_TRUE(known.NeedsNoLook({88, 96}, {-10, 9}));
  EXPECT_FALSE(known.NeedsNoLook({88, 168}, {0, 9}));
  EXPECT_FALSE(known.NeedsNoLook({88, 96}, {0, 8}));
  EXPECT_FALSE(known.Describes(1, ElementType::kInt64));
}

}  // namespace
}  // namespace devguard
