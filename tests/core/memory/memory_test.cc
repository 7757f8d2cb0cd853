#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "guard/memory/growth.h"
#include "guard/rules/out_of_memory.h"

namespace devguard {
namespace {

constexpr int64_t kMegabyte = 1'000'000;

// The samples at which a line with that many live tensors of 1 MB is worth a look.
std::vector<int> LooksAt(int samples, int64_t (*tensors_at)(int sample)) {
  GrowthTracker tracker(Rise::kMoreTensors);
  std::vector<int> looks;
  for (int i = 0; i < samples; ++i) {
    if (tracker.Observe({{1, {tensors_at(i) * kMegabyte, tensors_at(i)}}}, i, 0))
      looks.push_back(i);
  }
  return looks;
}

TEST(Growth, ARiseIsLookedAtEachTimeThatItHasDoubled) {
  EXPECT_THAT(LooksAt(100, [](int i) { return int64_t{2} * i; }), testing::ElementsAre(16, 33, 67));
}

TEST(Growth, ASawtoothIsLookedAtOnceAndNoiseNever) {
  EXPECT_THAT(LooksAt(500, [](int i) { return int64_t{i % 50}; }), testing::ElementsAre(32));
  EXPECT_THAT(LooksAt(500, [](int i) { return int64_t{100} + i * 7 % 3 * int64_t{40}; }),
              testing::IsEmpty());
}

TEST(Growth, OneTensorThatGetsLargerComesAloneEachTimeThatItHasDoubled) {
  GrowthTracker tracker(Rise::kLargerTensor);
  std::vector<int> looks;
  for (int i = 0; i < 100; ++i) {
    const int64_t bytes = 2 * kMegabyte * i;
    const std::optional<Growth> growth =
        tracker.Observe({{1, {bytes, 1}}, {2, {bytes, i}}, {3, {bytes / 100, 1}}}, i, 0);
    if (!growth) continue;
    looks.push_back(i);
    EXPECT_THAT(growth->lines, testing::ElementsAre(testing::Key(1)));
  }
  EXPECT_THAT(looks, testing::ElementsAre(16, 33, 67));
}

TEST(MemoryHistory, StaysSmallAndKeepsItsHighestSample) {
  MemoryHistory history;
  for (int i = 0; i < 5000; ++i) history.Add({i * 1.0, i, i == 1234 ? 99 : 1}, 100, {});
  const MemorySummary summary = history.Summarize(SiteTable());
  EXPECT_EQ(summary.samples.size(), MemoryHistory::kMaxSamples);
  EXPECT_EQ(std::ranges::max(summary.samples, {}, &MemorySample::allocated_bytes).step, 1234);
}

TEST(MemoryHistory, EndsAtTheLatestStepAndNotAfterTheProgramHasFreedItsMemory) {
  MemoryHistory history;
  const auto steps = [&] {
    std::vector<int64_t> all;
    for (const MemorySample& sample : history.Summarize(SiteTable()).samples)
      all.push_back(sample.step);
    return all;
  };
  history.Add({1.0, 1, 10}, 10, {});
  history.SetLatest({2.0, 2, 20});
  history.Add({3.0, 3, 30}, 30, {});
  EXPECT_THAT(steps(), testing::ElementsAre(1, 3));
  history.SetLatest({4.0, 4, 40});
  history.SetLatest({5.0, 5, 50});
  history.AddLast({6.0, 5, 35}, 50, {});
  EXPECT_THAT(steps(), testing::ElementsAre(1, 3, 5));
  const MemorySummary summary = history.Summarize(SiteTable());
  EXPECT_EQ(summary.samples.back().allocated_bytes, 50);
  EXPECT_EQ(summary.lines_step, 3);
}

TEST(OutOfMemory, ReadsTheSizeAndTheGpuFromTheError) {
  const FailedAllocation failed =
      ParseOutOfMemory("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a total")
          .value_or(FailedAllocation{});
  EXPECT_EQ(std::pair(failed.gpu, failed.bytes), std::pair(3, int64_t{3} << 29));
  EXPECT_FALSE(ParseOutOfMemory("MPS backend out of memory"));
}

TEST(OutOfMemory, ReadsEachFormOfTheErrorOfCudaMallocAsync) {
  const auto read = [](const std::string& text) {
    const FailedAllocation failed =
        ParseOutOfMemory("Allocation on device " + text).value_or(FailedAllocation{-1});
    return std::pair(failed.gpu, failed.bytes);
  };
  const std::string rest =
      " would exceed allowed memory. (out of memory)\nCurrently allocated     : 3.00 GiB\n"
      "Requested               : 2.00 MiB\nDevice limit            : 8.00 GiB";
  EXPECT_EQ(read("3" + rest), std::pair(3, int64_t{2} << 20));
  EXPECT_EQ(read("\x01" + rest), std::pair(1, int64_t{2} << 20));
  EXPECT_EQ(read(""), std::pair(0, int64_t{0}));
  EXPECT_EQ(read("failed").first, -1);
}

TEST(OutOfMemory, TellsItsCausesApart) {
  const auto said = [](int64_t allocated, int64_t reserved, std::optional<int64_t> others) {
    constexpr int64_t kGigabyte = 1000 * kMegabyte;
    const GpuFill fill{allocated * kGigabyte, reserved * kGigabyte, 0,
                       16 * kGigabyte,        16 * kGigabyte,       others};
    return ExplainOutOfMemory({0, kGigabyte}, fill, {}, SiteTable(), {},
                              [](const MemoryShare& /*share*/) { return Cure{}; })
        .message;
  };
  EXPECT_THAT(said(15, 15, 0), testing::HasSubstr("live data"));
  EXPECT_THAT(said(10, 15, 0), testing::HasSubstr("fragmentation"));
  EXPECT_THAT(said(5, 5, 10'000 * kMegabyte), testing::HasSubstr("others hold 10.0 GB"));
  EXPECT_THAT(said(5, 5, std::nullopt), testing::HasSubstr("held outside torch"));
}

}  // namespace
}  // namespace devguard
