#include <algorithm>
#include <array>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "guard/core/report.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

constexpr double kNotableShare = 0.01;
constexpr double kNotableSeconds = 1;

using Row = std::vector<std::string>;

// All transfers of one line. A blocking copy and the sync that ends it share a row.
struct LineCost {
  std::string place;
  std::vector<std::string> copies;
  int64_t syncs = 0;
  int64_t bytes = 0;
  std::optional<double> blocked_seconds;
};

std::string Plural(size_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

void AppendTable(const std::vector<Row>& rows, size_t left_out, std::string& text) {
  std::vector<int> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
  }
  for (const Row& row : rows) {
    text += "\n";
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&text, "  %-*s", widths[i], row[i]);
    absl::StripTrailingAsciiWhitespace(&text);
  }
  if (left_out > 0) absl::StrAppend(&text, "\n  and ", left_out, " more");
}

std::vector<LineCost> CostsByLine(const std::vector<Transfer>& transfers) {
  std::vector<LineCost> lines;
  for (const Transfer& transfer : transfers) {
    const std::string place = FileAndLine(transfer.site.file, transfer.site.line);
    if (lines.empty() || lines.back().place != place) lines.emplace_back().place = place;
    LineCost& line = lines.back();
    if (transfer.kind == TransferKind::kSync) {
      line.syncs += transfer.count;
    } else {
      line.copies.push_back(absl::StrCat(transfer.count, " ", TransferKindName(transfer.kind)));
    }
    line.bytes += transfer.bytes;
    if (transfer.blocked_seconds) {
      line.blocked_seconds = line.blocked_seconds.value_or(0) + *transfer.blocked_seconds;
    }
  }
  std::stable_sort(lines.begin(), lines.end(), [](const LineCost& a, const LineCost& b) {
    return std::tie(a.blocked_seconds, a.bytes) > std::tie(b.blocked_seconds, b.bytes);
  });
  return lines;
}

void AppendFindings(const std::vector<Finding>& findings, size_t max_rows, std::string& text) {
  absl::StrAppend(&text, "devguard: ", Plural(findings.size(), "finding"));
  if (findings.empty()) return;
  std::vector<Row> rows;
  for (const Finding& finding : absl::MakeSpan(findings).subspan(0, max_rows)) {
    rows.push_back({FileAndLine(finding.site.file, finding.site.line), RuleName(finding.rule),
                    absl::StrCat(ActionName(finding.action), " ", Plural(finding.count, "time"))});
    // A library that catches and rewords the error drops the note, so this may be its only showing.
    const std::string& hint = finding.explanation.hint;
    const bool show_hint =
        finding.action != Action::kMigrated && hint.find('\n') == std::string::npos;
    rows.back().push_back(show_hint ? "Fix: " + hint : "");
  }
  AppendTable(rows, findings.size() - rows.size(), text);
}

void AppendTransfers(const Report& report, size_t max_rows, std::string& text) {
  const std::vector<LineCost> lines = CostsByLine(report.transfers);
  if (lines.empty()) return;
  absl::StrAppend(&text, "\ndevguard: transfers on ", Plural(lines.size(), "line"),
                  report.simulated ? " (simulated GPU, so nothing is timed)" : "");
  std::vector<Row> rows = {{"line", "copies", "bytes", "syncs", "blocked"}};
  for (const LineCost& line : absl::MakeSpan(lines).subspan(0, max_rows)) {
    rows.push_back({line.place, line.copies.empty() ? "-" : absl::StrJoin(line.copies, ", "),
                    FormatBytes(line.bytes), absl::StrCat(line.syncs),
                    line.blocked_seconds ? FormatSeconds(*line.blocked_seconds) : "-"});
  }
  AppendTable(rows, lines.size() + 1 - rows.size(), text);
}

}  // namespace

std::string ToText(const Report& report, size_t max_rows) {
  std::string text;
  AppendFindings(report.findings, max_rows, text);
  AppendTransfers(report, max_rows, text);
  for (const Gap& gap : report.unavailable) {
    absl::StrAppend(&text, "\ndevguard: ", gap.part, " incomplete: ", gap.reason);
  }
  return text;
}

bool WorthPrinting(const Report& report, Summary summary) {
  if (summary != Summary::kAuto) return summary == Summary::kAlways;
  double blocked = 0;
  for (const Transfer& transfer : report.transfers) blocked += transfer.blocked_seconds.value_or(0);
  return !report.findings.empty() ||
         blocked >= std::max(kNotableSeconds, kNotableShare * report.run_seconds);
}

}  // namespace devguard
