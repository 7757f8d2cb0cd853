#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/report/grouping.h"
#include "guard/report/report.h"

namespace devguard {
namespace {

constexpr double kNotableSeconds = 1;
constexpr size_t kSummaryRows = 10;
constexpr size_t kColumnsWithoutTimeline = 6;
constexpr size_t kProcessesNamed = 4;

using Row = std::vector<std::string>;

std::string Time(const std::optional<double>& seconds) {
  return seconds ? FormatSeconds(*seconds) : "-";
}

void AppendTable(const std::vector<Row>& rows, size_t left_out, std::string& text) {
  std::vector<int> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
  }
  for (const Row& row : rows) {
    text += "\n";
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&text, "  %-*s", widths[i], row[i]);
    absl::StripTrailingAsciiWhitespace(&text);
  }
  if (left_out > 0) absl::StrAppend(&text, "\n  and ", left_out, " more");
}

void AppendFaults(const Report& report, const std::vector<Cause>& causes, size_t max_rows,
                  std::string& text) {
  std::vector<bool> leads(report.findings.size());
  for (const Cause& cause : causes) leads[cause.members.front()] = true;
  std::vector<Row> rows;
  size_t faults = 0;
  for (size_t i = 0; i < leads.size(); ++i) {
    const Finding& finding = report.findings[i];
    if (IsWordedAtExit(finding.rule) || ++faults > max_rows) continue;
    // A library that catches and rewords the error drops the note, so the summary may be the only
    // place where the user sees it.
    const std::string fix = FormatBriefFix(finding.explanation);
    const bool show_fix =
        leads[i] && finding.action != Action::kMigrated && fix.find('\n') == std::string::npos;
    rows.push_back({FileAndLine(finding.site.file, finding.site.line), RuleName(finding.rule),
                    absl::StrCat(ActionName(finding.action), " ", Plural(finding.count, "time")),
                    DescribeWitnesses(finding, report), show_fix ? fix : ""});
    if (rows.back()[3].empty()) rows.back().erase(rows.back().begin() + 3);
    if (finding.explanation.known) rows.back()[2] += ", in the baseline";
  }
  if (!rows.empty()) AppendTable(rows, faults - rows.size(), text);
}

Row CellsOf(const LineCost& line, absl::string_view margin) {
  return {absl::StrCat(margin, FileAndLine(line.site.file, line.site.line)),
          line.copies.empty() ? "-" : line.copies,
          FormatBytes(line.bytes),
          absl::StrCat(line.syncs),
          Time(line.blocked_seconds),
          Time(line.lost_seconds),
          Time(line.kernel_wait_seconds),
          Time(line.gpu_seconds),
          Time(line.idle_seconds)};
}

void AppendTransfers(const Report& report, size_t max_rows, std::string& text) {
  const std::vector<LineCost> lines = CostsByLine(report.transfers);
  if (lines.empty()) return;
  absl::StrAppend(&text, "\ndevguard: transfers on ", Plural(std::ssize(lines), "line"),
                  report.simulated ? " (simulated GPU, so nothing is timed)" : "");
  std::vector<Row> rows = {{"line", "copies", "bytes", "syncs", "blocked", "lost", "for kernels",
                            "copying", "GPU idled"}};
  for (const LineCost& line : absl::MakeSpan(lines).subspan(0, max_rows)) {
    rows.push_back(CellsOf(line, ""));
    // One library line would only repeat the row above it.
    if (line.inside.size() < 2 || line.in_loop == false) continue;
    const size_t shown = std::min(line.inside.size(), max_rows / 2);
    for (size_t i = 0; i < shown; ++i) rows.push_back(CellsOf(line.inside[i], "  in "));
    if (shown < line.inside.size())
      rows.push_back({absl::StrCat("  in ", line.inside.size() - shown, " more")});
  }
  if (absl::c_none_of(lines,
                      [](const LineCost& line) { return line.gpu_seconds || line.idle_seconds; })) {
    for (Row& row : rows) row.resize(kColumnsWithoutTimeline);
  }
  AppendTable(rows, lines.size() - std::min(lines.size(), max_rows), text);
}

void AppendCauses(const Report& report, const std::vector<Cause>& causes, bool full,
                  std::string& text) {
  size_t shown = 0;
  size_t left_out = 0;
  for (const Cause& cause : causes) {
    const Finding& finding = cause.lead;
    if (!full && !IsWordedAtExit(finding.rule)) continue;  // It was printed as it occurred.
    if (!full && (!cause.notable || ++shown > kSummaryRows)) {
      left_out += cause.members.size();
      continue;
    }
    Explanation explanation = finding.explanation;
    if (!cause.other_sites.empty())
      absl::StrAppend(&explanation.message, "\n", cause.DescribeOtherSites());
    if (IsWordedAtExit(finding.rule)) explanation.outcome = DescribeCost(finding);
    absl::StrAppend(&text, "\n", FormatFinding(finding.rule, finding.site, explanation));
    if (const std::string seen = full ? DescribeWitnesses(finding, report) : ""; !seen.empty())
      absl::StrAppend(&text, "\n  ", seen);
  }
  if (left_out > 0)
    absl::StrAppend(&text, "\ndevguard: the advice that would save least is left out (",
                    Plural(static_cast<int64_t>(left_out), "finding"), "). A report has it all.");
}

void AppendMemory(const MemorySummary& memory, std::string& text) {
  absl::StrAppend(&text, "\ndevguard: GPU memory peaked at ", FormatBytes(memory.peak_bytes));
  if (memory.lines.empty()) return;
  std::vector<Row> rows = {{"line", "live at the highest sample", "tensors"}};
  for (const MemoryLine& line : absl::MakeSpan(memory.lines).subspan(0, kSummaryRows))
    rows.push_back({FileAndLine(line.site.file, line.site.line), FormatBytes(line.bytes),
                    absl::StrCat(line.tensors)});
  AppendTable(rows, memory.lines.size() + 1 - rows.size(), text);
}

void AppendProcesses(const std::vector<Process>& processes, std::string& text) {
  if (processes.size() < 2) return;
  absl::StrAppend(&text, "\ndevguard: ", processes.size(), " processes, the costliest first");
  std::vector<Row> rows = {{"process", "host", "bytes", "blocked"}};
  for (const Process& process : absl::MakeSpan(processes).subspan(0, kSummaryRows)) {
    rows.push_back(
        {process.Label(), process.host, FormatBytes(process.bytes), Time(process.blocked_seconds)});
  }
  AppendTable(rows, processes.size() + 1 - rows.size(), text);
}

}  // namespace

std::string DescribeCounts(const Report& report) {
  const int64_t findings = std::ssize(report.findings);
  const int64_t causes = std::ssize(GroupByCause(report));
  const int64_t advice = absl::c_count_if(
      report.findings, [](const Finding& finding) { return IsAdvice(finding.rule); });
  const std::string of_them = advice == 0         ? ""
                              : advice < findings ? absl::StrCat(" (", advice, " of them advice)")
                                                  : " (advice)";
  return absl::StrCat(causes < findings ? Plural(causes, "cause") + ", " : "",
                      Plural(findings, "finding"), of_them);
}

std::string DescribeWitnesses(const Finding& finding, const Report& report) {
  std::set<std::string> everyone;
  for (const Process& process : report.processes) {
    if (process.rank || !process.worker.empty()) everyone.insert(process.Label());
  }
  if (report.processes.size() < 2 && everyone.empty()) return "";
  std::map<std::string, int64_t> counts;
  for (const Witness& witness : finding.witnesses) counts[witness.process] += witness.count;
  const bool all = everyone.size() > 1 && absl::c_all_of(everyone, [&](const std::string& label) {
                     return counts.contains(label);
                   });
  std::vector<std::string> parts;
  for (const auto& [label, count] : counts) {
    if (parts.size() < kProcessesNamed)
      parts.push_back(absl::StrCat(label, " (", Plural(count, "time"), ")"));
  }
  if (counts.size() > parts.size())
    parts.push_back(absl::StrCat("and ", counts.size() - parts.size(), " more"));
  const std::string lead = all                   ? absl::StrCat("On all ", everyone.size(), ": ")
                           : everyone.size() > 1 ? "ONLY on "
                                                 : "On ";
  return absl::StrCat(lead, absl::StrJoin(parts, ", "), ".");
}

std::string ToText(const Report& report, Detail detail) {
  const bool full = detail == Detail::kFull;
  const size_t max_rows = full ? std::numeric_limits<size_t>::max() : kSummaryRows;
  const std::vector<Cause> causes = GroupByCause(report);
  std::string text = "devguard: " + DescribeCounts(report);
  AppendFaults(report, causes, max_rows, text);
  AppendTransfers(report, max_rows, text);
  AppendProcesses(report.processes, text);
  AppendCauses(report, causes, full, text);
  if (full && report.memory) AppendMemory(*report.memory, text);
  if (report.timeline)
    absl::StrAppend(&text, "\ndevguard: the timeline is in ", ShortPath(report.timeline->file));
  for (const Gap& gap : report.unavailable)
    absl::StrAppend(&text, "\ndevguard: ", gap.part, " incomplete: ", gap.reason);
  return text;
}

std::string DescribeCost(const Finding& advice) {
  const std::string times = Plural(advice.count, "time");
  if (advice.saving_seconds)
    return absl::StrCat(times, advice.explanation.hint.empty() ? ". A cure" : ". The fix",
                        " should save ", FormatSeconds(*advice.saving_seconds), ".");
  if (advice.lost_seconds)
    return absl::StrCat(times, ", losing about ", FormatSeconds(*advice.lost_seconds), ".");
  if (!advice.cost_seconds) return times + ".";
  return absl::StrCat(times, ", blocking for ", FormatSeconds(*advice.cost_seconds), ".");
}

bool WorthPrinting(const Report& report, Summary summary) {
  if (summary != Summary::kAuto) return summary == Summary::kAlways;
  double blocked = 0;
  double lost = 0;
  for (const Transfer& transfer : report.transfers) {
    blocked += transfer.blocked_seconds.value_or(0);
    lost += transfer.lost_seconds.value_or(0);
  }
  return absl::c_any_of(GroupByCause(report), [](const Cause& cause) { return cause.notable; }) ||
         (report.timeline ? blocked > 0
                          : std::ranges::count(report.unavailable, "timeline", &Gap::part) > 0) ||
         lost >= std::max(kNotableSeconds, kNotableShare * report.run_seconds);
}

}  // namespace devguard
