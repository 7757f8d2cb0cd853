#include "guard/ordering/stream_order.h"

#include <algorithm>

namespace devguard {

void StreamOrder::Order(const Fence& from, const Fence& to) {
  if (!any()) return;
  const std::lock_guard lock(mutex_);
  clocks_.Order(from, to);
}

bool StreamOrder::Await(TransferEvent::Awaits what, const Fence& fence) {
  if (!any()) return false;
  const std::lock_guard lock(mutex_);
  absl::InlinedVector<Epoch, 2> waiting;
  for (const auto& [stream, copies] : copies_) {
    if (!clocks_.IsOver({stream, copies.needed})) waiting.push_back(clocks_.FirstOpen(stream));
  }
  clocks_.Await(what, fence);
  Summarize();
  return std::ranges::any_of(waiting, [this](Epoch epoch) { return clocks_.IsOver(epoch); });
}

void StreamOrder::Doubt() {
  if (!any()) return;
  const std::lock_guard lock(mutex_);
  clocks_.Doubt();
}

bool StreamOrder::IsDoubted(Epoch epoch) const {
  const std::lock_guard lock(mutex_);
  return clocks_.IsDoubted(epoch);
}

void StreamOrder::AddCopy(const AsyncCopy& copy, const Fence& stream,
                          absl::FunctionRef<bool(void*)> is_dead) {
  std::vector<std::shared_ptr<void>> dropped;  // Once the lock is free.
  const std::lock_guard lock(mutex_);
  if (storages_.size() >= sweep_at_) {
    absl::erase_if(storages_, [&](auto& entry) {
      Watched& watched = entry.second;
      watched.uses.DropFinished(clocks_);
      const bool is_over = watched.uses.empty() || is_dead(entry.first);
      if (is_over) dropped.push_back(std::move(watched.storage));
      return is_over;
    });
    sweep_at_ = std::max(kFirstSweep, 2 * storages_.size());
  }
  const Epoch now = clocks_.Now(clocks_.IdOf(stream));
  Copies& copies = copies_[now.stream];
  copies.any = now.tick;
  if (copy.host.storage) {
    (copy.download ? copies.download : copies.upload) = now.tick;
    if (copy.download || copy.reused) copies.needed = now.tick;
  }
  Summarize();
  for (const auto& [buffer, writes] :
       {std::pair(&copy.host, copy.download), std::pair(&copy.gpu, !copy.download)}) {
    if (!buffer->storage) continue;
    Watched& watched = storages_[buffer->storage.get()];
    if (!watched.storage) watched.storage = buffer->storage;
    watched.uses.Add({buffer->region, writes, copy.work, now}, clocks_);
  }
}

std::optional<Conflict> StreamOrder::FindCopy(void* storage, const Region& region, bool writes,
                                              std::optional<Fence> stream) {
  const std::lock_guard lock(mutex_);
  const auto watched = storages_.find(storage);
  if (watched == storages_.end()) return std::nullopt;
  const auto id = stream ? std::optional(clocks_.IdOf(*stream)) : std::nullopt;
  return Describe(watched->second.uses.FindConflict(region, writes, id, clocks_));
}

void StreamOrder::ForgetCopies(void* storage) {
  const std::lock_guard lock(mutex_);
  if (const auto watched = storages_.find(storage); watched != storages_.end())
    watched->second.uses = {};
}

void StreamOrder::StartWatching(absl::FunctionRef<AddressRange(void*)> locate) {
  const std::lock_guard lock(mutex_);
  memory_.Clear();
  pending_ |= kGpuMemory;
  for (auto& [storage, watched] : storages_) {
    const AddressRange range = locate(storage);
    if (range.begin == range.end) continue;
    for (Use use : watched.uses.all()) {
      use.region = use.region.Shifted(range.begin);
      if (use.region.end() <= range.end) memory_.BlockOf(range, clocks_).uses.Insert(use);
    }
    watched.uses = {};
  }
}

void StreamOrder::StopWatching() {
  const std::lock_guard lock(mutex_);
  pending_ &= ~kGpuMemory;
  memory_.Clear();
}

[[gnu::hot, gnu::flatten]] void StreamOrder::Allocate(AddressRange range, const Caller& caller,
                                                      const Fence& stream, bool inherits) {
  const std::lock_guard lock(mutex_);
  GpuMemory::Block& block = memory_.Allocate(range, {caller, clocks_.IdOf(stream)}, clocks_);
  if (!inherits) block.uses = {};
}

void StreamOrder::Release(int64_t address, const Fence& stream) {
  const std::lock_guard lock(mutex_);
  const StreamId id = clocks_.IdOf(stream);
  if (GpuMemory::Block* block = memory_.BlockAt(address))
    block->uses.DropIf([&](const Use& use) { return clocks_.Precedes(use.epoch, id); });
}

void StreamOrder::Forget(AddressRange storage, const Use& use) {
  const std::lock_guard lock(mutex_);
  memory_.BlockOf(storage, clocks_).uses.DropIf([&](const Use& other) {
    return other.epoch.stream == use.epoch.stream && other.epoch.tick <= use.epoch.tick &&
           other.region == use.region;
  });
}

[[gnu::hot, gnu::flatten]] std::optional<Conflict> StreamOrder::Touch(AddressRange storage,
                                                                      const Use& use,
                                                                      const Fence& stream) {
  const std::lock_guard lock(mutex_);
  return Touch(memory_.BlockOf(storage, clocks_), use, stream);
}

std::optional<Conflict> StreamOrder::TouchAt(int64_t address, Use& use, const Fence& stream,
                                             AddressRange& storage) {
  const std::lock_guard lock(mutex_);
  GpuMemory::Block* block = memory_.BlockAt(address);
  if (block == nullptr || block->is_free) return std::nullopt;
  storage = block->range;
  use.region = Region(address, storage.end).Partly();
  use.writes = block->is_unwritten;
  return Touch(*block, use, stream);
}

std::optional<Conflict> StreamOrder::Touch(GpuMemory::Block& block, const Use& use,
                                           const Fence& stream) {
  const StreamId id = clocks_.IdOf(stream);
  if (const Use* earlier = block.uses.FindConflict(use.region, use.writes, id, clocks_))
    return Describe(earlier);
  block.is_unwritten &= !use.writes;
  block.uses.Add({use.region, use.writes, use.work, clocks_.Now(id)}, clocks_);
  return std::nullopt;
}

[[gnu::noinline]] std::optional<Conflict> StreamOrder::Describe(const Use* use) const {
  if (use == nullptr) return std::nullopt;
  return Conflict{*use, clocks_.FenceOf(use->epoch.stream), clocks_.IsDoubted(use->epoch)};
}

void StreamOrder::Summarize() {
  unsigned pending = pending_ & kGpuMemory;
  for (const auto& [stream, copies] : copies_) {
    if (!clocks_.IsOver({stream, copies.any})) pending |= kAnyCopy;
    if (!clocks_.IsOver({stream, copies.upload})) pending |= kUpload;
    if (!clocks_.IsOver({stream, copies.download})) pending |= kDownload;
  }
  pending_.store(pending, std::memory_order_relaxed);
}

}  // namespace devguard
