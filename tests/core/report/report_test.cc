#include "guard/report/report.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "guard/report/file.h"

namespace devguard {
namespace {

TEST(Report, TextStaysTextAndWhatWasNotMeasuredIsNull) {
  Report report;
  report.findings.push_back({.site = {"a\"\n\xff.py", 3, "f"}});
  report.transfers.push_back({{"a.py", 1, "f"}, TransferKind::kSync, 1});
  const auto json = nlohmann::json::parse(ToJson(report));
  EXPECT_EQ(json["findings"][0]["site"]["file"], "a\"\n\uFFFD.py");
  EXPECT_TRUE(json["findings"][0]["origin"].is_null());
  EXPECT_TRUE(json["transfers"][0]["blocked_seconds"].is_null());
}

TEST(Report, TheSummaryRanksLinesByTimeAndJoinsACopyWithItsSync) {
  Report report;
  report.transfers = {{{"a.py", 1}, TransferKind::kHostToDevice, 9, 5000000, 0.001},
                      {{"a.py", 2}, TransferKind::kDeviceToHost, 2, 8, 0.5},
                      {{"a.py", 2}, TransferKind::kSync, 2, 0, 1.0}};
  report.transfers[2].lost_seconds = 1;
  EXPECT_EQ(ToText(report, Detail::kSummary),
            "devguard: 0 findings\n"
            "devguard: transfers on 2 lines\n"
            "  line    copies  bytes   syncs  blocked  lost\n"
            "  a.py:2  2 d2h   8 B     2      1.50 s   1.00 s\n"
            "  a.py:1  9 h2d   5.0 MB  0      1.00 ms  -");
  report.run_seconds = 50;
  EXPECT_TRUE(WorthPrinting(report, Summary::kAuto));
  report.run_seconds = 100;
  EXPECT_FALSE(WorthPrinting(report, Summary::kAuto));
}

TEST(Report, TheSummaryHasAdviceFromTwoPercentOfTheRun) {
  Report report{.run_seconds = 100};
  report.findings.push_back({.rule = Rule::kSyncInLoop, .cost_seconds = 50, .saving_seconds = 1.9});
  EXPECT_FALSE(WorthPrinting(report, Summary::kAuto));
  EXPECT_EQ(ToText(report, Detail::kSummary).find("should save"), std::string::npos);
  report.findings[0].saving_seconds = 2;
  EXPECT_TRUE(WorthPrinting(report, Summary::kAuto));
  EXPECT_NE(ToText(report, Detail::kSummary).find("should save 2.00 s"), std::string::npos);
}

TEST(ReportPath, ChildrenAddTheirPidUnlessTheNameTellsThemApart) {
  const auto child_path = [](const char* pattern, const char* parent_rank, const char* rank) {
    return ReportPath(pattern, {8, rank, ClaimReport(pattern, {7, parent_rank, ""})});
  };
  EXPECT_EQ(ReportPath("/no/%r.json", {7, "", ClaimReport("/no/%r.json", {7})}), "/no/main.json");
  EXPECT_EQ(child_path("/no/r.json", "", ""), "/no/r.8.json");
  EXPECT_EQ(child_path("/no/r.json", "", "1"), "/no/r.8.json");
  EXPECT_EQ(child_path("/no/%p-100%%", "", ""), "/no/8-100%");
  EXPECT_EQ(child_path("/no/%r.json", "", "1"), "/no/1.json");
  EXPECT_EQ(child_path("/no/%r.json", "1", "1"), "/no/1.8.json");
}

}  // namespace
}  // namespace devguard
