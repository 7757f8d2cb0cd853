// Synthetic records, so that the timeline is tested with no GPU.
#include "guard/timeline/timeline.h"

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "cupti_hooks/activity.h"
#include "guard/base/clock.h"

namespace devguard {
namespace {

class TimelineTest : public testing::Test {
 protected:
  // The GPU computes for 600 ns, then copies for 100. The host waits from 200 to 700.
  void AddStep(int64_t step, int64_t period) {
    const int64_t at = start_ + step * period;
    const auto id = static_cast<uint32_t>(step + 1);
    timeline_.AddLaunch(id, spot_);
    timeline_.AddRecords({{.type = GpuRecord::kCopy,
                           .kind = TransferKind::kDeviceToHost,
                           .correlation = id,
                           .begin = at + 600,
                           .end = at + 700},
                          {.correlation = id, .begin = at, .end = at + 600, .name = "_Z6kernelv"}});
    timeline_.AddSync({at + 200, at + 700, spot_}, at + 200);
  }
  nlohmann::json Trace() const { return nlohmann::json::parse(std::ifstream(path_)); }

  SiteTable sites_;
  Ledger ledger_;
  std::string path_ = testing::TempDir() + "devguard_trace_" + std::to_string(getpid());
  Timeline timeline_{path_, "test", sites_, ledger_};
  ExpressionId spot_ = sites_.InternExpression({sites_.InternSite({"a\".py", 3, "f"})});
  int64_t start_ = NowNs();
};

TEST_F(TimelineTest, SplitsAStallAndCapsItsCostAtWhatTheGpuIdled) {
  for (int step = 0; step < 11; ++step) AddStep(step, 1000);
  ASSERT_TRUE(timeline_.Settle(start_ + 20'000, false).ok());
  const Costs costs = ledger_.Snapshot().at(spot_);
  EXPECT_EQ(costs.stalls.count, 10);  // The last one's aftermath is still open.
  EXPECT_EQ(costs.stalls.kernel_wait_ns, 4000);
  EXPECT_EQ(costs.stalls.copy_ns, 1000);
  EXPECT_EQ(costs.stalls.idle_ns, 3000);
  EXPECT_EQ(costs.of(TransferKind::kDeviceToHost).gpu_ns, 1100);
  EXPECT_FALSE(timeline_.Summary().picture.empty());
  EXPECT_EQ(Trace()[2]["name"], "kernel()");
  EXPECT_EQ(Trace()[2]["args"]["file"], "a\".py");
}

TEST_F(TimelineTest, AStallCostsNoMoreThanItBlocked) {
  for (int step = 0; step < 2; ++step) AddStep(step, 100'000);
  ASSERT_TRUE(timeline_.Settle(start_ + 200'000, false).ok());
  EXPECT_EQ(ledger_.Snapshot().at(spot_).stalls.avoidable_ns, 500);
}

TEST_F(TimelineTest, IsWholeAfterEachSettleWhileThreadsAdd) {
  std::thread adding([this] {
    for (int step = 0; step < 300; ++step) AddStep(step, 1000);
  });
  for (int i = 0; i < 3; ++i) {
    ASSERT_TRUE(timeline_.Settle(start_ + 100'000, false).ok());
    EXPECT_TRUE(Trace().is_array());
  }
  adding.join();
  ASSERT_TRUE(timeline_.Settle(start_ + 1'000'000, false).ok());
  EXPECT_EQ(timeline_.Summary().records, 900);
}

TEST_F(TimelineTest, CountsWhatDoesNotFitAsLost) {
  timeline_.AddRecords(
      std::vector<GpuRecord>(1 << 19, {.type = GpuRecord::kMemset, .begin = INT64_MAX}));
  timeline_.AddRecords(std::vector<GpuRecord>(7));
  ASSERT_TRUE(timeline_.Settle(0, false).ok());
  EXPECT_EQ(timeline_.Summary().lost_records, 7);
}

template <typename Record>
void ExpectPinnedUploadFromGraph() {
  Record copy{};
  copy.kind = CUPTI_ACTIVITY_KIND_MEMCPY;
  copy.srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
  copy.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  copy.bytes = copy.end = copy.graphNodeId = 9;
  const GpuRecord read =
      ReadActivity(reinterpret_cast<CUpti_Activity&>(copy), 100).value_or(GpuRecord{});
  EXPECT_EQ(std::tuple(read.kind, read.pageable, read.from_graph, read.bytes, read.end),
            std::tuple(TransferKind::kHostToDevice, false, true, 9, 109));
}

TEST(Activity, ReadsTheRecordsOfCuda12And13Alike) {
  ExpectPinnedUploadFromGraph<CUpti_ActivityMemcpy5>();
  ExpectPinnedUploadFromGraph<CUpti_ActivityMemcpy6>();
  EXPECT_EQ(offsetof(CUpti_ActivityKernel9, name), offsetof(CUpti_ActivityKernel10, name));
  EXPECT_EQ(offsetof(CUpti_ActivityKernel9, graphNodeId),
            offsetof(CUpti_ActivityKernel10, graphNodeId));
}

}  // namespace
}  // namespace devguard
