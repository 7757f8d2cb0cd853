#include "guard/advice/ranking.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace devguard {
namespace {

struct LoggedValue {
  int64_t count;
  int64_t blocked_ms;
  int64_t lost_ms;
  int64_t long_waits = 0;
};

// The lines that get advice in a run of ten seconds, in their order. Each row is a line.
std::vector<int> AdvisedLines(const std::vector<LoggedValue>& rows) {
  SiteTable sites;
  CostTable table;
  int line = 0;
  for (const LoggedValue& row : rows) {
    Costs& costs = table[sites.InternExpression({sites.InternSite({"train.py", ++line})})];
    costs.habits.of(Rule::kSyncInLoop).count = row.count;
    Costs::Transfers& syncs = costs.of(TransferKind::kSync);
    syncs.count = syncs.timed = row.count;
    syncs.blocked_ns = row.blocked_ms * 1'000'000;
    syncs.long_waits = row.long_waits;
    syncs.lost_ns = row.lost_ms * 1'000'000;
  }
  const auto wanted = [](Rule /*rule*/, const Site& /*site*/) { return true; };
  const auto no_source = [](const Habit& /*habit*/) { return std::optional(Cure{}); };
  std::vector<int> lines;
  for (const Finding& advice : FindAdvice(table, {sites, 10, wanted, no_source}))
    lines.push_back(advice.site.line);
  return lines;
}

TEST(Advice, RanksByTheTimeLostAndNotByTheTimeBlocked) {
  EXPECT_THAT(AdvisedLines({{32, 900, 100}, {32, 300, 200}}), testing::ElementsAre(2, 1));
}

TEST(Advice, NeedsEnoughRepeats) {
  EXPECT_THAT(AdvisedLines({{31, 900, 900}, {32, 1, 1}}), testing::ElementsAre(2));
}

TEST(Advice, SaysNothingWhileTheGpuSetsThePace) {
  EXPECT_THAT(AdvisedLines({{100, 9000, 20, 98}}), testing::IsEmpty());
}

TEST(Advice, AFewLongWaitsForAnotherProcessHideNothing) {
  EXPECT_THAT(AdvisedLines({{100, 9000, 20, 30}}), testing::ElementsAre(1));
}

}  // namespace
}  // namespace devguard
