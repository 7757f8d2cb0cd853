// The memory of a tensor, remembered without keeping it alive.
#ifndef DEVGUARD_GUARD_TORCH_WEAK_VIEW_H_
#define DEVGUARD_GUARD_TORCH_WEAK_VIEW_H_

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "guard/abi/tensor_facts.h"

namespace devguard {

class WeakView {
 public:
  explicit WeakView(const at::Tensor& tensor);

  bool dead() const { return storage_.expired(); }
  const void* storage() const { return storage_._unsafe_get_target(); }
  Extent extent() const { return extent_; }
  // Writes through `.data` count no version.
  uint32_t version() const { return counter_.enabled() ? counter_.current_version() : 0; }

  // With a version counter of its own. Undefined if the memory is gone.
  at::Tensor Lock() const;

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::VariableVersion counter_;
  caffe2::TypeMeta dtype_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  int64_t offset_;
  Extent extent_;
};

// Moves the items that match to `out`, and destroys none.
template <typename Item, typename Predicate>
void MoveOut(std::vector<Item>& items, std::vector<Item>& out, const Predicate& matches) {
  const auto first = std::stable_partition(items.begin(), items.end(), std::not_fn(matches));
  std::move(first, items.end(), std::back_inserter(out));
  items.erase(first, items.end());
}

// Copies where no watcher and no version counter sees it. Each pair is a target and its source, and
// is skipped if either is undefined.
void CopyUnseen(const std::vector<std::pair<at::Tensor, at::Tensor>>& copies);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_WEAK_VIEW_H_
