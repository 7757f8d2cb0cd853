#include "guard/memory/history.h"

#include <algorithm>
#include <map>

namespace devguard {
namespace {

// If there is no room, the lower of the two samples that are closest in time goes.
void Append(std::vector<MemorySample>& samples, const MemorySample& sample) {
  if (samples.size() == MemoryHistory::kMaxSamples) {
    size_t closest = 1;
    const auto gap = [&](size_t i) { return samples[i].seconds - samples[i - 1].seconds; };
    for (size_t i = 2; i < samples.size(); ++i) closest = gap(i) < gap(closest) ? i : closest;
    const bool is_lower = samples[closest].allocated_bytes < samples[closest - 1].allocated_bytes;
    samples.erase(samples.begin() + static_cast<ptrdiff_t>(is_lower ? closest : closest - 1));
  }
  samples.push_back(sample);
}

}  // namespace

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
  if (sample.allocated_bytes > highest_.allocated_bytes) {
    highest_ = sample;
    at_highest_ = origins;
  }
  Append(samples_, sample);
  latest_.reset();
}

void MemoryHistory::AddLast(const MemorySample& sample, int64_t peak_bytes,
                            const MemoryByOrigin& origins) {
  peak_bytes_ = std::max(peak_bytes_, peak_bytes);
  if (empty() || sample.allocated_bytes >= latest_.value_or(samples_.back()).allocated_bytes)
    Add(sample, peak_bytes, origins);
}

MemorySummary MemoryHistory::Summarize(const SiteTable& sites) const {
  MemorySummary summary{peak_bytes_, MemoryByLine(at_highest_, sites), samples_, highest_.step};
  summary.lines.resize(std::min(summary.lines.size(), kMaxLines));
  if (latest_) Append(summary.samples, *latest_);
  return summary;
}

}  // namespace devguard
