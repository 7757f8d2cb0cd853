#include "guard/process/snapshot.h"

#include <unistd.h>

#include <set>

#include "absl/strings/str_cat.h"
#include "guard/base/clock.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/process/outputs.h"
#include "guard/process/runtime.h"
#include "guard/process/worker_channel.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

// A C++ program has no source to read.
CureSource cure_source = [](const Habit& /*habit*/) { return std::optional(Cure{}); };

MemorySource memory_source = [] { return std::optional<MemorySummary>(); };

// Findings are only ever appended, so the earlier ones are a prefix.
std::vector<Finding> Since(std::vector<Finding> now, const std::vector<Finding>& earlier) {
  for (size_t i = 0; i < std::min(now.size(), earlier.size()); ++i) {
    now[i].count -= earlier[i].count;
    now[i].bytes -= earlier[i].bytes;
  }
  std::erase_if(now, [](const Finding& finding) { return finding.count <= 0; });
  return now;
}

// Says which steps the timeline has, unless it has all or another gap describes it.
void AppendTimelineWindow(Report& report) {
  const Options& options = Runtime::Get().options();
  if (!options.timeline_steps || std::ranges::count(report.unavailable, "timeline", &Gap::part) > 0)
    return;
  const auto [first, last] = *options.timeline_steps;
  const uint32_t steps = step_counter.backward_passes();
  const std::string window = absl::StrCat("steps ", first, " to ", std::min(last, steps));
  std::string reason = "it and the times on the GPU cover only " + window;
  if (options.timeline.empty()) {
    reason = "'timeline_steps' is set, but 'timeline' names no file";
  } else if (steps < first) {
    reason = absl::StrCat("it was to begin at step ", first, ", and the run had ",
                          Plural(steps, "step"));
  } else if (!Runtime::Get().timeline_writer().Summary()) {
    reason = "nothing was recorded in " + window;
  }
  report.unavailable.push_back({"timeline", reason});
}

void AppendAdvice(CostTable costs, Report& report) {
  Runtime& runtime = Runtime::Get();
  // A timeline of a part of the run would predict only that part's saving.
  if (std::ranges::count(report.unavailable, "timeline", &Gap::part) > 0) {
    for (auto& entry : costs) entry.second.stalls = {};
  }
  // The transfers of a line with a fault may be its repair's, and a line that a fix rewrites
  // should not get a second edit.
  std::set<std::pair<std::string, int>> faulty;
  for (const Finding& fault : report.findings) {
    if (IsAdvice(fault.rule)) continue;
    faulty.emplace(fault.site.file, fault.site.line);
    if (const auto& edit = fault.explanation.edit; edit && !edit->insert)
      faulty.emplace(edit->file, edit->line);
  }
  const auto is_wanted = [&](Rule rule, const Site& site) {
    return !faulty.contains({site.file, site.line}) &&
           !runtime.options().Suppresses(rule, site.file);
  };
  for (Finding& advice :
       FindAdvice(costs, {runtime.sites(), report.run_seconds, is_wanted, *cure_source}))
    report.findings.push_back(std::move(advice));
}

// Renames its files to the names that users know, and adds the process in which it occurred.
void PrepareForReport(Finding& finding, const Process& process) {
  const auto rename = [](auto& place) { place.file = KnownName(place.file); };
  rename(finding.site);
  if (finding.explanation.origin) rename(*finding.explanation.origin);
  if (finding.explanation.other_site) rename(*finding.explanation.other_site);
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
  return {NowNs(), runtime.findings().Snapshot(), runtime.ledger().SetMark(),
          step_counter.backward_passes(), EndOfWorkerMessages()};
}

void SetCureSource(CureSource source) { cure_source = source; }

void SetMemorySource(MemorySource source) { memory_source = source; }

Report Snapshot(const Bookmark* since) {
  Runtime& runtime = Runtime::Get();
  const Bookmark start{runtime.start_ns()};
  if (since == nullptr) since = &start;
  Report report;
  report.mode = runtime.options().mode;
  report.simulated = runtime.simulated();
  report.run_seconds = Seconds(NowNs() - since->time_ns);
  report.findings = Since(runtime.findings().Snapshot(), since->findings);
  const CostTable costs = runtime.ledger().Snapshot(since->costs);
  report.steps = step_counter.backward_passes() - since->steps;
  report.unavailable = runtime.gaps();
  // A loader's worker, or the parent of the workers that train, has no steps to speak of.
  if (!costs.empty() || !(IsWorker() || HasHeardFromWorkers())) AppendTimelineWindow(report);
  AppendAdvice(costs, report);
  report.transfers = TransfersByLine(costs, runtime.sites(), report.steps);
  if (since == &start) report.memory = memory_source();
  if (report.memory) {
    for (MemoryLine& line : report.memory->lines) line.site.file = KnownName(line.site.file);
  }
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
