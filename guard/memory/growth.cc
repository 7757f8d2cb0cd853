#include "guard/memory/growth.h"

namespace devguard {
namespace {

constexpr int kMinRises = 5;
constexpr int kMaxFlatSamples = 16;

}  // namespace

std::optional<Growth> GrowthTracker::Observe(const MemoryByOrigin& now, int64_t passes,
                                             uint32_t phase) {
  absl::erase_if(trends_, [&](const auto& entry) { return !now.contains(entry.first); });
  Growth growth;
  int64_t largest = 0;
  for (const auto& [expression, live] : now) {
    const Trend fresh{live, passes, live.tensors};
    Trend& trend = trends_.try_emplace(expression, fresh).first->second;
    if (live.tensors > trend.most_tensors) {
      trend.most_tensors = live.tensors;
      trend.samples_since_rise = 0;
      ++trend.rises;
    } else if (2 * live.tensors <= trend.start.tensors + trend.most_tensors ||
               ++trend.samples_since_rise > kMaxFlatSamples) {
      trend = fresh;
    }
    if (trend.rises < kMinRises || live.tensors - trend.start.tensors < kMinTensors) continue;
    const int64_t gained = live.bytes - trend.start.bytes;
    const Returned& before = returned_[expression];
    if (gained <= (trend.was_returned || before.phase == phase ? 2 * before.bytes : 0)) continue;
    growth.lines[expression] = live;
    growth.bytes += gained;
    if (gained > largest) largest = gained, growth.passes = passes - trend.start_passes;
  }
  if (growth.bytes < kMinBytes) return std::nullopt;
  for (const auto& [expression, live] : growth.lines) {
    Trend& trend = trends_[expression];
    trend.was_returned = true;
    returned_[expression] = {live.bytes - trend.start.bytes, phase};
  }
  return growth;
}

}  // namespace devguard
