#include "guard/process/snapshot.h"

#include <unistd.h>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "guard/advice/ranking.h"
#include "guard/base/clock.h"
#include "guard/base/paths.h"
#include "guard/process/outputs.h"
#include "guard/process/runtime.h"
#include "guard/process/worker_channel.h"

namespace devguard {
namespace {

EvidenceSource evidence_source = nullptr;

// Findings are only ever appended, so the earlier ones are a prefix.
std::vector<Finding> Since(std::vector<Finding> now, const std::vector<Finding>& earlier) {
  for (size_t i = 0; i < std::min(now.size(), earlier.size()); ++i) {
    now[i].count -= earlier[i].count;
    now[i].bytes -= earlier[i].bytes;
  }
  std::erase_if(now, [](const Finding& finding) { return finding.count <= 0; });
  return now;
}

void AppendAdvice(const CostTable& costs, std::vector<Finding>& findings) {
  Runtime& runtime = Runtime::Get();
  for (const Advice& advice : FindAdvice(costs)) {
    const Site& site = runtime.sites().SiteOf(advice.expression);
    // The transfers of a line with a fault may be its repair's.
    const auto covers = [&](const Finding& known) {
      return known.site == site && (known.rule == advice.rule || !IsAdvice(known.rule));
    };
    if (runtime.options().Suppresses(advice.rule, site.file) || absl::c_any_of(findings, covers))
      continue;
    const CopyEvidence evidence = evidence_source != nullptr
                                      ? evidence_source(advice.expression, advice.cause)
                                      : CopyEvidence{};
    const auto cause = advice.cause == kNowhere
                           ? std::nullopt
                           : std::optional(runtime.sites().SiteOf(advice.cause));
    findings.push_back({advice.rule, Action::kObserved, site,
                        ExplainAdvice(advice, evidence, cause), advice.count, advice.bytes,
                        advice.cost_seconds, advice.saving_seconds, std::nullopt});
  }
}

// Renames its files to the names that users know, and adds the process in which it occurred.
void PrepareForReport(Finding& finding, const Process& process) {
  const auto rename = [](auto& place) { place.file = KnownName(place.file); };
  rename(finding.site);
  if (finding.explanation.origin) rename(*finding.explanation.origin);
  if (finding.explanation.edit) rename(*finding.explanation.edit);
  if (finding.explanation.inside) rename(*finding.explanation.inside);
  for (Fix& fix : finding.explanation.further_fixes) {
    if (fix.edit) rename(*fix.edit);
  }
  finding.witnesses = {
      {process.Label(), process.rank, process.gpu, finding.explanation.task, finding.count}};
}

}  // namespace

Report ReportOn(Finding finding) {
  const Process process = DescribeThisProcess();
  PrepareForReport(finding, process);
  return {.processes = {process}, .findings = {std::move(finding)}};
}

Bookmark Bookmark::Now() {
  Runtime& runtime = Runtime::Get();
  runtime.timeline_writer().Settle();
  return {NowNs(), runtime.findings().Snapshot(), runtime.ledger().Snapshot(),
          EndOfWorkerMessages()};
}

void SetEvidenceSource(EvidenceSource source) { evidence_source = source; }

Report Snapshot(const Bookmark* since) {
  Runtime& runtime = Runtime::Get();
  const Bookmark start{runtime.start_ns()};
  if (since == nullptr) since = &start;
  Report report;
  report.mode = runtime.options().mode;
  report.simulated = runtime.simulated();
  report.run_seconds = Seconds(NowNs() - since->time_ns);
  report.findings = Since(runtime.findings().Snapshot(), since->findings);
  const CostTable costs = Since(runtime.ledger().Snapshot(), since->costs);
  AppendAdvice(costs, report.findings);
  report.transfers = TransfersByLine(costs, runtime.sites());
  report.unavailable = runtime.gaps();
  report.timeline = runtime.timeline_writer().Summary();
  if (report.timeline && report.timeline->lost_records > 0) {
    report.unavailable.push_back(
        {"timeline", absl::StrCat(report.timeline->lost_records, " records were lost")});
  }
  Process& process = report.processes.emplace_back(DescribeThisProcess());
  for (Transfer& transfer : report.transfers) {
    transfer.site.file = KnownName(transfer.site.file);
    process.bytes += transfer.bytes;
    Accumulate(process.blocked_seconds, transfer.blocked_seconds);
  }
  for (Finding& finding : report.findings) PrepareForReport(finding, process);
  return report;
}

}  // namespace devguard
