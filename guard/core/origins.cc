#include "guard/core/origins.h"

#include <algorithm>
#include <utility>

namespace devguard {

void Origin::Add(const Move& move) {
  auto history = std::make_shared<std::vector<Move>>();
  if (moves) history->assign(moves->begin() + (moves->size() == kMaxMoves ? 1 : 0), moves->end());
  history->push_back(move);
  moves = std::move(history);
}

OriginTable::~OriginTable() {
  for (void* storage : young_) {
    if (storage != nullptr) ops_.unwatch(storage);
  }
  for (const auto& entry : old_) ops_.unwatch(entry.first);
}

Origin* OriginTable::Find(void* storage) {
  if (storage == nullptr) return nullptr;
  for (size_t i = 0; i < kNurserySize; ++i) {
    if (young_[i] == storage) return &young_origins_[i];
  }
  const auto found = old_.find(storage);
  return found == old_.end() ? nullptr : &found->second;
}

Origin& OriginTable::Insert(void* storage, Origin origin) {
  const size_t slot = next_++ % kNurserySize;
  if (void* evicted = std::exchange(young_[slot], nullptr)) {
    if (ops_.expired(evicted)) {
      ops_.unwatch(evicted);
    } else {
      Promote(evicted, std::move(young_origins_[slot]));
    }
  }
  ops_.watch(storage);
  young_[slot] = storage;
  return young_origins_[slot] = std::move(origin);
}

size_t OriginTable::size() const { return old_.size() + std::min(next_, kNurserySize); }

void OriginTable::Promote(void* storage, Origin origin) {
  if (old_.size() >= sweep_at_) {
    absl::erase_if(old_, [this](const auto& entry) {
      const bool expired = ops_.expired(entry.first);
      if (expired) ops_.unwatch(entry.first);
      return expired;
    });
    sweep_at_ = std::max(kFirstSweep, 2 * old_.size());
  }
  old_.emplace(storage, std::move(origin));
}

}  // namespace devguard
