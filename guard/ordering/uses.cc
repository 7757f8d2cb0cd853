#include "guard/ordering/uses.h"

#include <algorithm>
#include <bit>

namespace devguard {
namespace {

using UseKey = std::pair<int, int64_t>;

UseKey KeyOfUse(const Use& use) {
  const auto length = static_cast<uint64_t>(use.region.end() - use.region.begin());
  return {std::bit_width(length), use.region.begin()};
}

template <typename List, typename Visit>
void ForEachNear(List& uses, const Region& region, const Visit& visit) {
  constexpr size_t kQuickerToScan = 8;
  if (uses.size() <= kQuickerToScan) return static_cast<void>(std::ranges::for_each(uses, visit));
  for (auto at = uses.begin(); at != uses.end();) {
    const int level = KeyOfUse(*at).first;
    const auto first_from = [&](UseKey key) {
      return std::ranges::lower_bound(at, uses.end(), key, {}, KeyOfUse);
    };
    at = first_from({level, region.begin() - (int64_t{1} << level)});
    for (; at != uses.end() && KeyOfUse(*at) < UseKey(level, region.end()); ++at) visit(*at);
    at = first_from({level, INT64_MAX});
  }
}

}  // namespace

const Use* Uses::FindConflict(const Region& region, bool writes, std::optional<StreamId> stream,
                              const Clocks& clocks) const {
  const Use* found = nullptr;
  ForEachNear(uses_, region, [&](const Use& use) {
    // What an old tensor has left in the memory is garbage either way.
    if (!writes && (!use.writes || use.freed)) return;
    if (stream ? clocks.Precedes(use.epoch, *stream) : clocks.IsOver(use.epoch)) return;
    if ((found == nullptr || clocks.IsDoubted(found->epoch)) && use.region.Overlaps(region))
      found = &use;
  });
  return found;
}

void Uses::Add(Use use, const Clocks& clocks) {
  Use* free_place = nullptr;
  ForEachNear(uses_, use.region, [&](Use& older) {
    const bool is_outdone = (use.writes || !older.writes) &&
                            clocks.Precedes(older.epoch, use.epoch.stream) &&
                            use.region.Contains(older.region);
    if (!is_outdone) return;
    older.epoch.tick = 0;
    if (KeyOfUse(older) == KeyOfUse(use)) free_place = &older;
  });
  if (free_place != nullptr) {
    *free_place = std::move(use);
    return;
  }
  if (uses_.size() >= sweep_at_) DropFinished(clocks);
  Insert(std::move(use));
}

[[gnu::hot, gnu::noinline]] void Uses::Insert(Use use) {
  const auto* place = std::ranges::upper_bound(uses_, KeyOfUse(use), {}, KeyOfUse);
  uses_.insert(place, std::move(use));
}

void Uses::DropIf(absl::FunctionRef<bool(const Use&)> is_unwanted) {
  uses_.erase(std::remove_if(uses_.begin(), uses_.end(), is_unwanted), uses_.end());
}

[[gnu::hot, gnu::noinline, gnu::flatten]] void Uses::DropFinished(const Clocks& clocks) {
  DropIf([&](const Use& use) { return clocks.IsOver(use.epoch); });
  sweep_at_ = std::max(kFewUses, 2 * uses_.size());
}

}  // namespace devguard
