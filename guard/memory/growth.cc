#include "guard/memory/growth.h"

namespace devguard {
namespace {

constexpr int kMinRises = 5;
constexpr int kMaxFlatSamples = 16;

}  // namespace

int64_t GrowthTracker::Level(const LiveMemory& live) const {
  return rise_ == Rise::kMoreTensors ? live.tensors : live.bytes;
}

bool GrowthTracker::Follow(Trend& trend, const LiveMemory& live, int64_t passes) const {
  if (Level(live) > trend.highest) {
    trend.highest = Level(live);
    trend.samples_since_rise = 0;
    ++trend.rises;
  } else if (2 * Level(live) <= Level(trend.start) + trend.highest ||
             ++trend.samples_since_rise > kMaxFlatSamples) {
    trend = {live, passes, Level(live)};
  }
  if (rise_ == Rise::kMoreTensors)
    return trend.rises >= kMinRises && live.tensors - trend.start.tensors >= kMinTensors;
  // This waits longer, so that a graph behind the tensor is found first.
  return trend.rises >= kMinTensors && live.tensors < kMinTensors &&
         live.bytes - trend.start.bytes >= kMinBytes;
}

std::optional<Growth> GrowthTracker::Observe(const MemoryByOrigin& now, int64_t passes,
                                             uint32_t phase) {
  absl::erase_if(trends_, [&](const auto& entry) { return !now.contains(entry.first); });
  Growth growth{.rise = rise_};
  int64_t largest = 0;
  for (const auto& [expression, live] : now) {
    Trend& trend = trends_.try_emplace(expression, Trend{live, passes, Level(live)}).first->second;
    if (!Follow(trend, live, passes)) continue;
    if (rise_ == Rise::kLargerTensor && !growth.lines.empty()) continue;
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

bool Plateau::Observe(const MemoryByOrigin& now, uint32_t operators) {
  constexpr int kMinTurnovers = 2;
  LiveMemory live;
  for (const auto& [expression, before] : lines_) {
    if (const auto found = now.find(expression); found != now.end()) live.Add(found->second);
  }
  const int64_t level_for = operators - risen_at_;
  const bool has_turned_over = std::exchange(identity_, live.identity) != live.identity;
  if (live.bytes > highest_) {
    highest_ = live.bytes;
    risen_at_ = operators;
    turnovers_ = 0;
    return has_stopped_ = false;
  }
  // What each epoch fills anew has not come to rest.
  was_emptied_ |= 2 * live.bytes < highest_;
  turnovers_ += has_turned_over ? 1 : 0;
  has_stopped_ |= !was_emptied_ && turnovers_ >= kMinTurnovers && level_for >= rise_;
  return has_stopped_;
}

}  // namespace devguard
