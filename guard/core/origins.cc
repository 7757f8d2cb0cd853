#include "guard/core/origins.h"

#include <algorithm>
#include <utility>

namespace devguard {

[[gnu::hot]] void Origin::Add(const Move& move) {
  auto history = std::make_shared<std::vector<Move>>();
  if (moves) history->assign(moves->begin() + (moves->size() == kMaxMoves ? 1 : 0), moves->end());
  history->push_back(move);
  moves = std::move(history);
}

OriginTable::~OriginTable() {
  AgeNewborns();
  for (void* storage : young_) {
    if (storage != nullptr) ops_.unwatch(storage);
  }
  for (const auto& entry : old_) ops_.unwatch(entry.first);
}

[[gnu::hot]] Origin* OriginTable::Find(void* storage) {
  if (storage == nullptr) return nullptr;
  for (uint32_t i = 0; i < newborn_count_; ++i) {
    if (newborn_[i] == storage) AgeNewborns();
  }
  for (size_t i = 0; i < kNurserySize; ++i) {
    if (young_[i] == storage) return &young_origins_[i];
  }
  const auto found = old_.find(storage);
  return found == old_.end() ? nullptr : &found->second;
}

size_t OriginTable::size() const {
  return old_.size() + std::min(next_, kNurserySize) + newborn_count_;
}

[[gnu::hot]] void OriginTable::AgeNewborns() noexcept {
  for (uint32_t i = 0, count = std::exchange(newborn_count_, 0); i < count; ++i) {
    try {
      if (!ops_.unwatch_if_dead(newborn_[i])) Keep(newborn_[i]).made = newborn_spots_[i];
    } catch (const std::bad_alloc&) {
      ops_.unwatch(newborn_[i]);
    }
  }
}

[[gnu::hot]] Origin& OriginTable::Keep(void* storage) {
  const size_t slot = next_++ % kNurserySize;
  void* evicted = std::exchange(young_[slot], nullptr);
  if (evicted != nullptr && !ops_.unwatch_if_dead(evicted))
    Promote(evicted, std::move(young_origins_[slot]));
  young_[slot] = storage;
  return young_origins_[slot] = {};
}

[[gnu::hot]] void OriginTable::Promote(void* storage, Origin&& origin) {
  if (old_.size() >= sweep_at_) {
    absl::erase_if(old_, [this](const auto& entry) { return ops_.unwatch_if_dead(entry.first); });
    sweep_at_ = std::max(kFirstSweep, 2 * old_.size());
  }
  old_.emplace(storage, std::move(origin));
}

}  // namespace devguard
