#include "guard/core/in_flight.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace devguard {

void InFlight::Add(AsyncCopy copy, Fence stream) {
  const std::lock_guard lock(mutex_);
  if (entries_.size() == kMaxCopies) entries_.erase(entries_.begin());
  entries_.push_back({std::move(copy), {stream}});
  Summarize();
}

void InFlight::Order(Fence from, Fence to, bool replaces) {
  if (!any()) return;
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    const bool follows = absl::c_linear_search(entry.fences, from);
    auto* known = absl::c_find(entry.fences, to);
    if (follows && known == entry.fences.end())
      entry.fences.push_back(to);
    else if (!follows && replaces && known != entry.fences.end())
      entry.fences.erase(known);
  }
  std::erase_if(entries_, [](const Entry& entry) { return entry.fences.size() > kMaxFences; });
  Summarize();
}

bool InFlight::Await(const TransferEvent& sync) {
  if (!any()) return false;
  bool needed = false;
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) {
    const bool done =
        sync.awaits == TransferEvent::kDevice || absl::c_linear_search(entry.fences, sync.fence);
    needed |= done && (entry.copy.download || entry.copy.reused);
    return done;
  });
  Summarize();
  return needed;
}

void InFlight::Clear() { Await({TransferKind::kSync}); }

void InFlight::Forget(void* storage) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_,
                [storage](const Entry& entry) { return entry.copy.storage.get() == storage; });
  Summarize();
}

std::optional<AsyncCopy> InFlight::Conflict(void* storage, Extent extent, bool writes) const {
  const std::lock_guard lock(mutex_);
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    const AsyncCopy& copy = entry->copy;
    if (copy.storage.get() == storage && (writes || copy.download) && copy.extent.Overlaps(extent))
      return copy;
  }
  return std::nullopt;
}

void InFlight::Summarize() {
  const bool downloads =
      absl::c_any_of(entries_, [](const Entry& entry) { return entry.copy.download; });
  state_ = downloads ? kDownloads : entries_.empty() ? kNothing : kUploads;
}

}  // namespace devguard
