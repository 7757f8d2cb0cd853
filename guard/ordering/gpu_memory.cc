#include "guard/ordering/gpu_memory.h"

#include <algorithm>

namespace devguard {
namespace {

void MarkFreed(GpuMemory::Block& block) {
  for (Use& use : block.uses.all()) {
    if (!use.freed) use.freed = block.maker;
  }
}

// Copies the uses that reach into `to`, cut down to it where that can be told.
void Inherit(GpuMemory::Block& from, GpuMemory::Block& to, const Clocks& clocks) {
  const Region whole(to.range.begin, to.range.end);
  for (const Use& use : from.uses.all()) {
    if (clocks.IsOver(use.epoch) || !use.region.Overlaps(whole)) continue;
    Use part = use;
    if (use.region.is_contiguous() && !use.region.is_partial())
      part.region = {std::max(use.region.begin(), whole.begin()),
                     std::min(use.region.end(), whole.end())};
    to.uses.Insert(std::move(part));
  }
}

}  // namespace

GpuMemory::Block& GpuMemory::Allocate(AddressRange range, const Maker& maker,
                                      const Clocks& clocks) {
  Block* block = BlockAt(range.begin);
  if (block != nullptr && block->range == range) {
    MarkFreed(*block);
  } else {
    block = &Carve(range, /*frees=*/true, clocks);
  }
  block->maker = maker;
  block->is_unwritten = true;
  block->is_free = false;
  return *block;
}

GpuMemory::Block& GpuMemory::BlockOf(AddressRange storage, const Clocks& clocks) {
  Block* block = BlockAt(storage.begin);
  if (block != nullptr && storage.end <= block->range.end) return *block;
  return Carve(storage, /*frees=*/false, clocks);
}

GpuMemory::Block* GpuMemory::BlockAt(int64_t address) {
  const auto next = blocks_.upper_bound(address);
  return next != blocks_.end() && next->second->range.begin <= address ? next->second.get()
                                                                       : nullptr;
}

[[gnu::hot, gnu::noinline]] GpuMemory::Block& GpuMemory::Carve(AddressRange range, bool frees,
                                                               const Clocks& clocks) {
  if (blocks_.size() >= sweep_at_) DropFreeBlocks(clocks);
  auto block = std::make_unique<Block>(Block{range});
  for (auto at = blocks_.upper_bound(range.begin);
       at != blocks_.end() && at->second->range.begin < range.end;
       at = blocks_.upper_bound(range.begin)) {
    const std::unique_ptr<Block> old = std::move(at->second);
    blocks_.erase(at);
    if (frees) MarkFreed(*old);
    Inherit(*old, *block, clocks);
    for (const AddressRange rest :
         {AddressRange{old->range.begin, range.begin}, AddressRange{range.end, old->range.end}}) {
      if (rest.begin >= rest.end) continue;
      Block kept{rest, old->maker, false, frees || old->is_free};
      Inherit(*old, kept, clocks);
      if (!kept.uses.empty()) blocks_.emplace(rest.end, std::make_unique<Block>(std::move(kept)));
    }
  }
  return *blocks_.emplace(range.end, std::move(block)).first->second;
}

void GpuMemory::DropFreeBlocks(const Clocks& clocks) {
  absl::erase_if(blocks_, [&](const auto& entry) {
    entry.second->uses.DropFinished(clocks);
    return entry.second->is_free && entry.second->uses.empty();
  });
  sweep_at_ = std::max(kFirstSweep, 2 * blocks_.size());
}

}  // namespace devguard
