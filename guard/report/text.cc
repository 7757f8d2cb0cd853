#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/report/report.h"

namespace devguard {
namespace {

constexpr double kNotableShare = 0.01;
constexpr double kNotableSeconds = 1;
constexpr size_t kSummaryRows = 10;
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

bool Matters(const Finding& finding, const Report& report) {
  return !IsAdvice(finding.rule) || finding.Cost() >= kNotableShare * report.run_seconds;
}

void AppendFaults(const Report& report, size_t max_rows, std::string& text) {
  std::vector<Row> rows;
  size_t faults = 0;
  size_t causes = 0;
  const std::vector<size_t> firsts = FirstOfCause(report.findings);
  for (size_t i = 0; i < firsts.size(); ++i) {
    const Finding& finding = report.findings[i];
    if (IsAdvice(finding.rule)) continue;
    causes += firsts[i] == i ? 1 : 0;
    if (++faults > max_rows) continue;
    // A library that catches and rewords the error drops the note, so the summary may be the only
    // place where the user sees it.
    const std::string& hint = finding.explanation.hint;
    const bool show_hint = firsts[i] == i && finding.action != Action::kMigrated && !hint.empty() &&
                           hint.find('\n') == std::string::npos;
    rows.push_back({FileAndLine(finding.site.file, finding.site.line), RuleName(finding.rule),
                    absl::StrCat(ActionName(finding.action), " ", Plural(finding.count, "time")),
                    DescribeWitnesses(finding, report), show_hint ? "Fix: " + hint : ""});
    if (rows.back()[3].empty()) rows.back().erase(rows.back().begin() + 3);
    if (finding.explanation.known) rows.back()[2] += ", in the baseline";
  }
  absl::StrAppend(&text, "devguard: ",
                  causes < faults ? Plural(static_cast<int64_t>(causes), "cause") + ", " : "",
                  Plural(static_cast<int64_t>(faults), "finding"));
  if (!rows.empty()) AppendTable(rows, faults - rows.size(), text);
}

void AppendTransfers(const Report& report, size_t max_rows, std::string& text) {
  const std::vector<LineCost> lines = CostsByLine(report.transfers);
  if (lines.empty()) return;
  absl::StrAppend(&text, "\ndevguard: transfers on ", Plural(std::ssize(lines), "line"),
                  report.simulated ? " (simulated GPU, so nothing is timed)" : "");
  std::vector<Row> rows = {
      {"line", "copies", "bytes", "syncs", "blocked", "for kernels", "copying", "GPU idled"}};
  for (const LineCost& line : absl::MakeSpan(lines).subspan(0, max_rows)) {
    rows.push_back({line.place, line.copies.empty() ? "-" : line.copies, FormatBytes(line.bytes),
                    absl::StrCat(line.syncs), Time(line.blocked_seconds),
                    Time(line.kernel_wait_seconds), Time(line.gpu_seconds),
                    Time(line.idle_seconds)});
  }
  if (absl::c_none_of(lines,
                      [](const LineCost& line) { return line.gpu_seconds || line.idle_seconds; })) {
    for (Row& row : rows) row.resize(5);
  }
  AppendTable(rows, lines.size() + 1 - rows.size(), text);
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

std::vector<LineCost> CostsByLine(const std::vector<Transfer>& transfers) {
  std::vector<LineCost> lines;
  for (const Transfer& transfer : transfers) {
    const std::string place = FileAndLine(transfer.site.file, transfer.site.line);
    if (lines.empty() || lines.back().place != place) lines.emplace_back().place = place;
    LineCost& line = lines.back();
    if (transfer.kind == TransferKind::kSync) {
      line.syncs += transfer.count;
    } else {
      absl::StrAppend(&line.copies, line.copies.empty() ? "" : ", ", transfer.count, " ",
                      TransferKindName(transfer.kind));
    }
    line.bytes += transfer.bytes;
    Accumulate(line.blocked_seconds, transfer.blocked_seconds);
    Accumulate(line.kernel_wait_seconds, transfer.kernel_wait_seconds);
    Accumulate(line.gpu_seconds, transfer.gpu_seconds);
    Accumulate(line.idle_seconds, transfer.idle_seconds);
  }
  const auto rank = [](const LineCost& line) {
    std::optional<double> lost = line.idle_seconds;
    Accumulate(lost, line.gpu_seconds);
    return std::tuple(lost, line.blocked_seconds, line.bytes);
  };
  std::stable_sort(lines.begin(), lines.end(),
                   [&](const LineCost& a, const LineCost& b) { return rank(a) > rank(b); });
  return lines;
}

std::vector<size_t> FirstOfCause(const std::vector<Finding>& findings) {
  absl::flat_hash_map<std::string, size_t> seen;
  std::vector<size_t> firsts;
  for (const Finding& finding : findings) {
    const std::string& cause = finding.explanation.cause;
    firsts.push_back(cause.empty() ? firsts.size()
                                   : seen.try_emplace(cause, firsts.size()).first->second);
  }
  return firsts;
}

std::vector<std::string> DescribeOtherSites(const std::vector<Finding>& findings) {
  std::vector<std::string> texts(findings.size());
  const std::vector<size_t> firsts = FirstOfCause(findings);
  for (size_t i = 0; i < findings.size(); ++i) {
    std::string& text = texts[firsts[i]];
    const Site& site = findings[i].site;
    if (site != findings[firsts[i]].site)
      absl::StrAppend(&text, text.empty() ? "It also fails at " : ", ",
                      FileAndLine(site.file, site.line));
  }
  for (std::string& text : texts) text += text.empty() ? "" : ".";
  return texts;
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
  std::string text;
  AppendFaults(report, max_rows, text);
  AppendTransfers(report, max_rows, text);
  AppendProcesses(report.processes, text);
  size_t shown = 0;
  const std::vector<size_t> firsts = FirstOfCause(report.findings);
  const std::vector<std::string> other_sites = DescribeOtherSites(report.findings);
  for (size_t i = 0; i < firsts.size(); ++i) {
    const Finding& finding = report.findings[i];
    if (firsts[i] != i) continue;
    if (!full && (!IsAdvice(finding.rule) || !Matters(finding, report) || ++shown > max_rows))
      continue;
    Explanation explanation = finding.explanation;
    if (!other_sites[i].empty()) absl::StrAppend(&explanation.message, "\n", other_sites[i]);
    if (IsAdvice(finding.rule)) explanation.outcome = DescribeCost(finding);
    absl::StrAppend(&text, "\n", FormatFinding(finding.rule, finding.site, explanation));
    if (const std::string seen = full ? DescribeWitnesses(finding, report) : ""; !seen.empty())
      absl::StrAppend(&text, "\n  ", seen);
  }
  if (report.timeline)
    absl::StrAppend(&text, "\ndevguard: the timeline is in ", ShortPath(report.timeline->file));
  for (const Gap& gap : report.unavailable)
    absl::StrAppend(&text, "\ndevguard: ", gap.part, " incomplete: ", gap.reason);
  return text;
}

std::string DescribeCost(const Finding& advice) {
  const std::string times = Plural(advice.count, "time");
  if (advice.saving_seconds)
    return absl::StrCat(times, ". The fix should save ", FormatSeconds(*advice.saving_seconds),
                        ".");
  if (!advice.cost_seconds) return times + ".";
  return absl::StrCat(times, ", blocking for ", FormatSeconds(*advice.cost_seconds),
                      ". The timeline option shows how much of that is lost.");
}

bool WorthPrinting(const Report& report, Summary summary) {
  if (summary != Summary::kAuto) return summary == Summary::kAlways;
  double blocked = 0;
  for (const Transfer& transfer : report.transfers) blocked += transfer.blocked_seconds.value_or(0);
  return absl::c_any_of(report.findings,
                        [&](const Finding& finding) { return Matters(finding, report); }) ||
         (report.timeline && blocked > 0) ||
         blocked >= std::max(kNotableSeconds, kNotableShare * report.run_seconds);
}

}  // namespace devguard
