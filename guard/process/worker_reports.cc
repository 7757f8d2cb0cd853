#include "guard/process/worker_reports.h"

#include <unistd.h>

#include <bit>
#include <set>
#include <utility>

#include "guard/base/paths.h"
#include "guard/process/outputs.h"
#include "guard/process/runtime.h"
#include "guard/process/snapshot.h"
#include "guard/process/worker_channel.h"

namespace devguard {
namespace {

// What the parent has been told. Each message holds only what is new, so the parent adds them up.
struct Sent {
  pid_t worker = 0;
  uint64_t occurrences = 0;
  std::vector<std::pair<int64_t, int64_t>> totals;  // The count and bytes of each stored finding.
  CostTable costs;
  int64_t results = 0;
  int64_t next_result = 0;  // With which news is due.
};

// Only Python processes are workers, so the GIL protects this.
Sent& SentByThisProcess() {
  static auto* const sent = new Sent;
  if (sent->worker != getpid()) *sent = {.worker = getpid()};
  return *sent;
}

// Leaves in `finding` what has not been sent, and counts that as sent. False if nothing is left.
bool TakeNews(size_t position, Finding& finding) {
  auto& totals = SentByThisProcess().totals;
  totals.resize(std::max(totals.size(), position + 1));
  const auto [count, bytes] = std::exchange(totals[position], {finding.count, finding.bytes});
  finding.count -= count;
  finding.bytes -= bytes;
  for (Witness& witness : finding.witnesses) witness.count = finding.count;
  return finding.count > 0;
}

// Counts them as sent.
std::vector<Transfer> TakeNewTransfers(const CostTable& costs) {
  const CostTable sent = std::exchange(SentByThisProcess().costs, costs);
  std::vector<Transfer> transfers = TransfersByLine(Since(costs, sent), Runtime::Get().sites());
  for (Transfer& transfer : transfers) transfer.site.file = KnownName(transfer.site.file);
  return transfers;
}

void SendNewFindings() {
  std::vector<Finding> findings = Runtime::Get().findings().Snapshot();
  for (size_t i = 0; i < findings.size(); ++i) {
    if (TakeNews(i, findings[i])) SendToParent(ToJson(ReportOn(std::move(findings[i]))));
  }
}

}  // namespace

void KeepParentInformed() {
  if (!IsWorker()) return;
  Sent& sent = SentByThisProcess();
  const FindingStore& store = Runtime::Get().findings();
  if (!std::has_single_bit(++sent.occurrences) && sent.totals.size() == store.size()) return;
  SendNewFindings();
}

void HandOverNews() {
  // The parent keeps every message, so after this many they become rarer.
  constexpr int64_t kAlwaysSent = 1024;
  if (!IsWorker()) return;
  Sent& sent = SentByThisProcess();
  if (++sent.results < sent.next_result) return;
  sent.next_result = sent.results + 1 + sent.results / kAlwaysSent;
  SendNewFindings();
  const CostTable costs = Runtime::Get().ledger().Snapshot();
  Report report{.transfers = TakeNewTransfers(costs)};
  if (report.transfers.empty()) return;
  report.simulated = Runtime::Get().simulated();
  Process& process = report.processes.emplace_back(DescribeThisProcess());
  for (const Transfer& transfer : TransfersByLine(costs, Runtime::Get().sites())) {
    process.bytes += transfer.bytes;
    Accumulate(process.blocked_seconds, transfer.blocked_seconds);
  }
  SendToParent(ToJson(report));
}

bool HandOverToParent(Report report) {
  if (!IsWorker()) return false;
  const bool idle =
      report.findings.empty() && report.transfers.empty() && report.unavailable.empty();
  if (idle) return true;
  // The stored findings come first, and advice after them.
  const size_t stored = std::min(Runtime::Get().findings().size(), report.findings.size());
  for (size_t i = 0; i < stored; ++i) TakeNews(i, report.findings[i]);
  std::erase_if(report.findings, [](const Finding& finding) { return finding.count <= 0; });
  report.transfers = TakeNewTransfers(Runtime::Get().ledger().Snapshot());
  report.timeline.reset();
  return SendToParent(ToJson(report));
}

std::vector<Report> WorkerReports(int64_t since) {
  std::vector<Report> reports;
  for (const std::string& message : WorkerMessages(since)) {
    // A worker may have been killed in the middle of one.
    if (absl::StatusOr<Report> read = FromJson(message); read.ok())
      reports.push_back(*std::move(read));
  }
  return reports;
}

Report MergeWithWorkers(Report own, std::vector<Report> workers) {
  if (workers.empty()) return own;
  workers.insert(workers.begin(), own);
  Report merged = Merge(workers);
  // The costliest come first, so this keeps the entry that has a worker's totals.
  std::set<int> seen;
  std::vector<Process> processes;
  for (Process& process : merged.processes) {
    if (seen.insert(process.pid).second) processes.push_back(std::move(process));
  }
  merged.processes = std::move(processes);
  merged.mode = own.mode;
  merged.run_seconds = own.run_seconds;
  return merged;
}

}  // namespace devguard
