// Many threads on the one Runtime, as under CUPTI's callbacks. CI runs these under ThreadSanitizer.
#include <gmock/gmock.h>

#include <fstream>
#include <latch>
#include <nlohmann/json.hpp>
#include <thread>

#include "guard/process/record_transfer.h"
#include "guard/process/runtime.h"
#include "guard/process/snapshot.h"

namespace devguard {
namespace {

constexpr int kThreads = 8;
constexpr int kRounds = 400;

// Starts all threads at once, and has one more call `meanwhile` until they are done.
void RunTogether(absl::FunctionRef<void(int thread, int round)> work,
                 absl::FunctionRef<void()> meanwhile) {
  std::latch start(kThreads + 1);
  std::atomic<int> running = kThreads;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      start.arrive_and_wait();
      for (int round = 0; round < kRounds; ++round) {
        work(thread, round);
        std::this_thread::yield();
      }
      // Relaxed, so that it orders nothing that the code under test has left unordered.
      running.fetch_sub(1, std::memory_order_relaxed);
    });
  }
  start.arrive_and_wait();
  do meanwhile();
  while (running.load(std::memory_order_relaxed) > 0);
}

ExpressionId ExpressionAt(const Site& site, int column) {
  SiteTable& sites = Runtime::Get().sites();
  return sites.InternExpression({sites.InternSite(site), site.line, column, column + 1});
}

TEST(Concurrency, TheLedgerAndTheFindingsLoseNoCount) {
  Runtime& runtime = Runtime::Get();
  const Bookmark before = Bookmark::Now();
  const Site site{"ledger.py", 1, "work"};
  std::atomic<int> firsts = 0;
  RunTogether(
      [&](int /*thread*/, int round) {
        RecordTransfer(
            {.kind = TransferKind::kDeviceToHost, .bytes = 4, .begin_ns = 0, .blocked_ns = 1000},
            {ExpressionAt(site, round % 50)}, {});
        const SiteId id = runtime.sites().InternSite(site);
        if (runtime.findings().Add({Rule::kHostRead, Action::kMigrated, id}, site, {}, 4)) ++firsts;
        if (round % 100 != 0) return;
        runtime.SetOptions(runtime.options());
        runtime.NoteGap(Part::kTransfers, "once");
      },
      [] { Snapshot(); });

  const Report report = Snapshot(&before);
  EXPECT_EQ(firsts, 1);
  EXPECT_EQ(report.findings.at(0).count, kThreads * kRounds);
  EXPECT_EQ(report.unavailable.size(), 1);
  ASSERT_EQ(report.transfers.size(), 1);
  EXPECT_EQ(report.transfers[0].bytes, 4 * kThreads * kRounds);
  EXPECT_NEAR(report.transfers[0].blocked_seconds.value_or(0), 1e-6 * kThreads * kRounds, 1e-9);
}

TEST(Concurrency, ACopyIsOrderedByItsOwnWaitsAlone) {
  StreamOrder& order = Runtime::Get().stream_order();
  const auto is_dead = [](void* /*storage*/) { return false; };
  const std::shared_ptr<void> unawaited = std::make_shared<int>();
  order.AddCopy({.download = true, .host = {unawaited, {0, 8}}}, {Fence::kNonBlockingStream, 1, 1},
                is_dead);
  order.StartWatching([](void* /*storage*/) { return AddressRange{}; });
  RunTogether(
      [&](int thread, int round) {
        const uintptr_t handle = uintptr_t{10} * (thread + 1);
        const Fence copying{Fence::kNonBlockingStream, handle, 1};
        const Fence reading{Fence::kNonBlockingStream, handle + 1, 1};
        const Fence event{Fence::kEvent, handle + 2};
        const std::shared_ptr<void> host = std::make_shared<int>();
        const AddressRange gpu{int64_t{512} * (thread + 1), int64_t{512} * (thread + 1) + 8};
        const Use read{{gpu.begin, gpu.end}};
        order.Allocate(gpu, {}, copying, false);
        order.Touch(gpu, {read.region, true}, copying);
        order.AddCopy({.host = {host, {0, 8}}}, copying, is_dead);
        EXPECT_TRUE(order.Touch(gpu, read, reading));
        order.Order(copying, event);
        order.Order(event, reading);
        EXPECT_FALSE(order.Touch(gpu, read, reading));
        EXPECT_TRUE(order.FindCopy(host.get(), {0, 8}, true));
        RecordTransfer({.kind = TransferKind::kSync, .fence = round % 2 == 0 ? event : copying},
                       {ExpressionAt({"order.py", 1, "work"}, thread)}, {});
        EXPECT_FALSE(order.FindCopy(host.get(), {0, 8}, true));
      },
      [&] {
        EXPECT_TRUE(order.FindCopy(unawaited.get(), {0, 8}, false));
      });
  order.StopWatching();
  order.Clear();
}

TEST(Concurrency, TheTimelineKeepsEveryRecordWhileItIsWritten) {
  Runtime& runtime = Runtime::Get();
  TimelineWriter& writer = runtime.timeline_writer();
  const std::string path = testing::TempDir() + "devguard_threads_" + std::to_string(getpid());
  writer.Open(path, path, "test");
  RunTogether(
      [&](int thread, int round) {
        const ExpressionId expression = ExpressionAt({"timeline.py", thread + 1, "work"}, 0);
        const auto id = static_cast<uint32_t>(thread * kRounds + round + 1);
        const int64_t now = NowNs();
        runtime.timeline()->AddLaunch(id, expression);
        runtime.timeline()->AddRecords(
            {{.correlation = id, .begin = now, .end = now + 1, .name = "_Z6kernelv"}});
        RecordTransfer({.kind = TransferKind::kSync, .begin_ns = now}, {expression}, {});
        RecordSyncEnd(NowNs());
      },
      [&] {
        writer.Settle();
        Snapshot();
      });
  writer.Close();

  std::map<std::string, int> counts;
  for (const auto& event : nlohmann::json::parse(std::ifstream(path)))
    ++counts[event.value("cat", "")];
  EXPECT_EQ(counts["kernel"], kThreads * kRounds);
  EXPECT_EQ(counts["sync"], kThreads * kRounds);
  EXPECT_EQ(writer.Summary().value_or(TimelineSummary{.lost_records = -1}).lost_records, 0);
}

}  // namespace
}  // namespace devguard
