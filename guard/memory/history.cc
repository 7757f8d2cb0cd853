#include "guard/memory/history.h"

#include <algorithm>
#include <map>

namespace devguard {

std::vector<MemoryLine> MemoryByLine(const MemoryByOrigin& origins, const SiteTable& sites) {
  std::map<Site, LiveMemory> by_site;
  for (const auto& [expression, live] : origins) {
    if (expression != kNowhere && live.bytes > 0) by_site[sites.SiteOf(expression)].Add(live);
  }
  std::vector<MemoryLine> lines;
  lines.reserve(by_site.size());
  for (const auto& [site, live] : by_site)
    lines.push_back({site, live.bytes, live.tensors, live.allocated_bytes});
  std::ranges::stable_sort(lines, std::greater(), &MemoryLine::bytes);
  return lines;
}

bool MemoryHistory::IsDue(double seconds) const {
  constexpr size_t kFirstSamples = 20;
  constexpr double kShortestGap = 0.25;
  constexpr double kGapShare = 0.02;
  return samples_.size() < kFirstSamples ||
         seconds - samples_.back().seconds >=
             std::max(kShortestGap, kGapShare * (seconds - samples_.front().seconds));
}

void MemoryHistory::Add(const MemorySample& sample, int64_t peak_bytes,
                        const MemoryByOrigin& origins) {
  peak_bytes_ = std::max(peak_bytes_, peak_bytes);
  if (sample.allocated_bytes > highest_bytes_) {
    highest_bytes_ = sample.allocated_bytes;
    at_highest_ = origins;
  }
  // Of the two samples that are closest in time, the lower goes.
  if (samples_.size() == kMaxSamples) {
    size_t closest = 1;
    const auto gap = [&](size_t i) { return samples_[i].seconds - samples_[i - 1].seconds; };
    for (size_t i = 2; i < samples_.size(); ++i) closest = gap(i) < gap(closest) ? i : closest;
    const bool is_lower = samples_[closest].allocated_bytes < samples_[closest - 1].allocated_bytes;
    samples_.erase(samples_.begin() + static_cast<ptrdiff_t>(is_lower ? closest : closest - 1));
  }
  samples_.push_back(sample);
}

void MemoryHistory::AddLast(const MemorySample& sample, int64_t peak_bytes,
                            const MemoryByOrigin& origins) {
  peak_bytes_ = std::max(peak_bytes_, peak_bytes);
  if (samples_.empty() || sample.allocated_bytes >= samples_.back().allocated_bytes)
    Add(sample, peak_bytes, origins);
}

MemorySummary MemoryHistory::Summarize(const SiteTable& sites) const {
  MemorySummary summary{peak_bytes_, MemoryByLine(at_highest_, sites), samples_};
  summary.lines.resize(std::min(summary.lines.size(), kMaxLines));
  return summary;
}

}  // namespace devguard
