#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "guard/report/report.h"

namespace devguard {
namespace {

void Join(Finding& total, const Finding& part) {
  total.AddOccurrences(part);
  total.witnesses.insert(total.witnesses.end(), part.witnesses.begin(), part.witnesses.end());
}

void Join(LibraryLine& total, const LibraryLine& part) {
  total.count += part.count;
  total.bytes += part.bytes;
  Accumulate(total.blocked_seconds, part.blocked_seconds);
  Accumulate(total.lost_seconds, part.lost_seconds);
}

void Join(Transfer& total, const Transfer& part) {
  total.count += part.count;
  total.bytes += part.bytes;
  for (const auto time :
       {&Transfer::blocked_seconds, &Transfer::gpu_seconds, &Transfer::kernel_wait_seconds,
        &Transfer::copy_seconds, &Transfer::idle_seconds, &Transfer::lost_seconds}) {
    Accumulate(total.*time, part.*time);
  }
  total.in_loop = std::max(total.in_loop, part.in_loop);
  total.in_training = std::max(total.in_training, part.in_training);
  for (const LibraryLine& line : part.inside) {
    const auto same = std::ranges::find(total.inside, line.site, &LibraryLine::site);
    same != total.inside.end() ? Join(*same, line) : total.inside.push_back(line);
  }
}

}  // namespace

std::string Process::Label() const {
  if (!worker.empty()) return worker;
  return rank ? absl::StrCat("rank ", *rank) : absl::StrCat(host, ":", pid);
}

Report Merge(const std::vector<Report>& reports) {
  Report merged;
  std::map<std::tuple<Rule, Action, Site>, size_t> findings;
  std::map<std::pair<Site, TransferKind>, Transfer> transfers;
  std::set<std::pair<std::string, std::string>> gaps;
  for (const Report& report : reports) {
    merged.mode = report.mode;
    merged.simulated |= report.simulated;
    merged.run_seconds = std::max(merged.run_seconds, report.run_seconds);
    merged.steps += report.steps;
    merged.processes.insert(merged.processes.end(), report.processes.begin(),
                            report.processes.end());
    for (const Finding& finding : report.findings) {
      const auto [entry, added] = findings.try_emplace({finding.rule, finding.action, finding.site},
                                                       merged.findings.size());
      added ? merged.findings.push_back(finding) : Join(merged.findings[entry->second], finding);
    }
    for (const Transfer& transfer : report.transfers) {
      const auto [entry, added] = transfers.try_emplace({transfer.site, transfer.kind}, transfer);
      if (!added) Join(entry->second, transfer);
    }
    for (const Gap& gap : report.unavailable) {
      if (gaps.emplace(gap.part, gap.reason).second) merged.unavailable.push_back(gap);
    }
    if (report.timeline && (!merged.timeline || merged.timeline->picture.empty()))
      merged.timeline = report.timeline;
    if (report.memory && (!merged.memory || merged.memory->peak_bytes < report.memory->peak_bytes))
      merged.memory = report.memory;
  }
  for (auto& [key, transfer] : transfers) merged.transfers.push_back(std::move(transfer));
  const auto order = [](const Finding& finding) {
    return std::pair(IsAdvice(finding.rule), -finding.Cost().value_or(0));
  };
  std::stable_sort(merged.findings.begin(), merged.findings.end(),
                   [&](const Finding& a, const Finding& b) { return order(a) < order(b); });
  std::stable_sort(
      merged.processes.begin(), merged.processes.end(), [](const Process& a, const Process& b) {
        return std::tie(a.blocked_seconds, a.bytes) > std::tie(b.blocked_seconds, b.bytes);
      });
  return merged;
}

}  // namespace devguard
