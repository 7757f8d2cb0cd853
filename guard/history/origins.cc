#include "guard/history/origins.h"

#include <algorithm>
#include <utility>

namespace devguard {

[[gnu::hot, gnu::flatten]] Origin Origin::Moved(const Origin* before, const Move& move) {
  Origin origin{.made = move.expression, .moves = before == nullptr ? nullptr : before->moves};
  origin.Add(move);
  return origin;
}

void Origin::Add(const Move& move) {
  auto history = std::make_shared<std::vector<Move>>();
  if (moves) history->assign(moves->begin() + (moves->size() == kMaxMoves ? 1 : 0), moves->end());
  history->push_back(move);
  moves = std::move(history);
}

OriginTable::~OriginTable() {
  while (recent_results_.size() > 0) ops_.unwatch(recent_results_.Pop().storage);
  for (void* storage : young_) {
    if (storage != nullptr) ops_.unwatch(storage);
  }
  for (const auto& entry : old_) ops_.unwatch(entry.first);
}

[[gnu::hot]] Origin* OriginTable::Find(void* storage) {
  if (Origin* origin = FindOnHost(storage)) return origin;
  for (uint32_t i = recent_results_.size(); i-- > 0;) {
    if (recent_results_[i].storage == storage) return Expand(recent_results_.Remove(i));
  }
  return nullptr;
}

[[gnu::hot]] Origin* OriginTable::FindOnHost(void* storage) {
  if (storage == nullptr) return nullptr;
  for (size_t i = 0; i < kNurserySize; ++i) {
    if (young_[i] == storage) return &young_origins_[i];
  }
  const auto found = old_.find(storage);
  return found == old_.end() ? nullptr : &found->second;
}

size_t OriginTable::size() const {
  return old_.size() + std::min(next_, kNurserySize) + recent_results_.size();
}

void OriginTable::ForEach(absl::FunctionRef<void(void* storage, ExpressionId made)> visit) {
  for (const auto& [storage, origin] : old_) visit(storage, origin.made);
  for (size_t i = 0; i < kNurserySize; ++i) {
    if (young_[i] != nullptr) visit(young_[i], young_origins_[i].made);
  }
  ForEachRecent([&](const RecentResult& result) { visit(result.storage, result.made); });
}

void OriginTable::ForEachRecent(absl::FunctionRef<void(const RecentResult&)> visit) {
  for (uint32_t i = 0; i < recent_results_.size(); ++i) visit(recent_results_[i]);
}

[[gnu::hot]] Origin* OriginTable::Expand(const RecentResult& result) noexcept {
  try {
    Origin origin{result.made};
    if (result.is_upload)
      origin = Origin::Moved(nullptr, {result.made, {}, {Device::kCuda, result.gpu}});
    return &(Keep(result.storage) = std::move(origin));
  } catch (const std::bad_alloc&) {
    ops_.unwatch(result.storage);
    return nullptr;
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
