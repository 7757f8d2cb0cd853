#include "guard/torch/ties.h"

#include <algorithm>
#include <array>
#include <vector>

#include "guard/abi/locks.h"
#include "guard/torch/inspect.h"
#include "guard/torch/weak_view.h"

namespace devguard {
namespace {

class Side : public WeakView {
 public:
  using WeakView::WeakView;

  // Whether it has been written to since the last call.
  bool HasChanged(c10::ArrayRef<void*> written) {
    const uint32_t before = std::exchange(seen_, version());
    return before != seen_ || std::find(written.begin(), written.end(), storage()) != written.end();
  }

 private:
  uint32_t seen_ = version();
};

struct Ties {
  Mutex mutex;
  std::vector<std::array<Side, 2>> pairs;
};

Ties& TheTies() {
  static auto* const ties = new Ties;
  return *ties;
}

}  // namespace

void Tie(const at::Tensor& original, const at::Tensor& copy) {
  if (PlaceOf(*original.unsafeGetTensorImpl()).storage == nullptr ||
      PlaceOf(*copy.unsafeGetTensorImpl()).storage == nullptr)
    return;
  const std::lock_guard lock(TheTies().mutex);
  TheTies().pairs.push_back({Side(original), Side(copy)});
}

bool UpdateTies(c10::ArrayRef<void*> written_storages) {
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  std::vector<std::array<Side, 2>> dead;  // Dropping them can run Python, so not under the lock.
  bool any = false;
  {
    const std::lock_guard lock(TheTies().mutex);
    auto& pairs = TheTies().pairs;
    MoveOut(pairs, dead, [](const auto& pair) { return pair[0].dead() || pair[1].dead(); });
    any = !pairs.empty();
    for (auto& [original, copy] : pairs) {
      const bool original_changed = original.HasChanged(written_storages);
      if (copy.HasChanged(written_storages)) {
        copies.emplace_back(original.Lock(), copy.Lock());
      } else if (original_changed) {
        copies.emplace_back(copy.Lock(), original.Lock());
      }
    }
  }
  CopyUnseen(copies);
  return any;
}

bool IsTied(const c10::TensorImpl& tensor, void* ignored_copy) {
  const TensorFacts facts = FactsOf(tensor);
  const std::lock_guard lock(TheTies().mutex);
  return std::ranges::any_of(TheTies().pairs, [&](const auto& pair) {
    const auto& [original, copy] = pair;
    return original.storage() == facts.place.storage && original.extent().Overlaps(facts.extent) &&
           !copy.dead() && copy.storage() != ignored_copy;
  });
}

}  // namespace devguard
