#include "guard/ordering/region.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

namespace devguard {
namespace {

struct RandomView {
  explicit RandomView(std::mt19937& random) {
    const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
    const int64_t element = int64_t{1} << below(3);
    const int64_t begin = below(12) * element;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    for (int64_t byte = 0; byte < element; ++byte) bytes.insert(begin + byte);
    for (int64_t dims = below(4); dims > 0; --dims) {
      sizes.push_back(1 + below(4));
      strides.push_back(below(13));
      for (const int64_t byte : std::set(bytes)) {
        for (int64_t i = 1; i < sizes.back(); ++i)
          bytes.insert(byte + i * strides.back() * element);
      }
    }
    region = {begin, element, sizes, strides};
  }

  Region region;
  std::set<int64_t> bytes;
};

TEST(Region, AgreesWithTheBytesOfRandomViews) {
  std::mt19937 random(1);
  int interleaved = 0;
  for (int round = 0; round < 10'000; ++round) {
    const RandomView a(random);
    const RandomView b(random);
    const bool shares =
        std::ranges::any_of(a.bytes, [&](int64_t byte) { return b.bytes.contains(byte); });
    ASSERT_EQ(a.region.Overlaps(b.region), shares) << round;
    ASSERT_TRUE(!a.region.Contains(b.region) || std::ranges::includes(a.bytes, b.bytes)) << round;
    interleaved +=
        !shares && a.region.begin() < b.region.begin() && b.region.begin() < a.region.end() ? 1 : 0;
  }
  EXPECT_GT(interleaved, 100);
}

TEST(Region, AnIndexedAccessOverlapsOnlyWhatCoversAllThatItCouldTouch) {
  const Region some = Region(8, 16).Partly();
  EXPECT_TRUE(some.Overlaps({0, 16}));
  EXPECT_FALSE(some.Overlaps({0, 15}));
  EXPECT_FALSE(some.Overlaps(some));
}

}  // namespace
}  // namespace devguard
