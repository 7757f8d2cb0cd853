#include "guard/report/grouping.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

void AddTransfer(LineCost& line, const Transfer& transfer) {
  if (transfer.kind == TransferKind::kSync) {
    line.syncs += transfer.count;
  } else {
    line.copy_count += transfer.count;
    absl::StrAppend(&line.copies, line.copies.empty() ? "" : ", ", transfer.count, " ",
                    TransferKindName(transfer.kind));
  }
  line.bytes += transfer.bytes;
  line.in_loop = std::max(line.in_loop, transfer.in_loop);
  line.in_training = std::max(line.in_training, transfer.in_training);
  Accumulate(line.blocked_seconds, transfer.blocked_seconds);
  Accumulate(line.lost_seconds, transfer.lost_seconds);
  Accumulate(line.kernel_wait_seconds, transfer.kernel_wait_seconds);
  Accumulate(line.gpu_seconds, transfer.gpu_seconds);
  Accumulate(line.idle_seconds, transfer.idle_seconds);
}

}  // namespace

std::string Cause::DescribeOtherSites() const {
  std::string text;
  const char* opening = IsAdvice(lead.rule) ? "It also occurs at " : "It also fails at ";
  for (const Site& site : other_sites)
    absl::StrAppend(&text, text.empty() ? opening : ", ", FileAndLine(site.file, site.line));
  return text.empty() ? text : text + ".";
}

std::vector<Cause> GroupByCause(const Report& report) {
  absl::flat_hash_map<std::string, size_t> seen;
  std::vector<Cause> causes;
  for (size_t i = 0; i < report.findings.size(); ++i) {
    const Finding& finding = report.findings[i];
    const std::string& name = finding.explanation.cause;
    const size_t position =
        name.empty() ? causes.size() : seen.try_emplace(name, causes.size()).first->second;
    if (position == causes.size()) {
      causes.push_back({finding, {i}});
      continue;
    }
    Cause& cause = causes[position];
    cause.members.push_back(i);
    if (finding.site != cause.lead.site) cause.other_sites.push_back(finding.site);
    if (IsAdvice(finding.rule)) cause.lead.AddOccurrences(finding);
  }
  for (Cause& cause : causes) {
    // The simulator times nothing, so none of its advice can be called small.
    const std::optional<double> cost = cause.lead.Cost();
    cause.notable = !cost || *cost >= kNotableShare * report.run_seconds;
  }
  std::ranges::stable_sort(causes, {}, [](const Cause& cause) {
    return std::pair(IsAdvice(cause.lead.rule), -cause.lead.Cost().value_or(0));
  });
  return causes;
}

std::vector<LineCost> CostsByLine(const std::vector<Transfer>& transfers) {
  std::vector<LineCost> lines;
  std::vector<std::multimap<Site, Transfer>> library_parts;
  for (const Transfer& transfer : transfers) {
    const Site& site = transfer.site;
    if (lines.empty() || lines.back().site.file != site.file ||
        lines.back().site.line != site.line) {
      lines.push_back({site});
      library_parts.emplace_back();
    }
    AddTransfer(lines.back(), transfer);
    for (const LibraryLine& part : transfer.inside) {
      library_parts.back().emplace(part.site, Transfer{.site = part.site,
                                                       .kind = transfer.kind,
                                                       .count = part.count,
                                                       .bytes = part.bytes,
                                                       .blocked_seconds = part.blocked_seconds,
                                                       .lost_seconds = part.lost_seconds});
    }
  }
  for (size_t i = 0; i < lines.size(); ++i) {
    std::vector<Transfer> parts;
    for (auto& [site, part] : library_parts[i]) parts.push_back(std::move(part));
    lines[i].inside = CostsByLine(parts);
  }
  std::ranges::stable_sort(lines, std::greater(), [](const LineCost& line) {
    std::optional<double> measured = line.idle_seconds;
    Accumulate(measured, line.gpu_seconds);
    return std::tuple(measured, line.lost_seconds, line.blocked_seconds, line.bytes, line.syncs);
  });
  return lines;
}

}  // namespace devguard
