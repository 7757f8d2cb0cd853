#include "guard/torch/ties.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "guard/torch/inspect.h"
#include "guard/torch/watchers.h"

namespace devguard {
namespace {

// A tensor that owns nothing.
class Side {
 public:
  explicit Side(const at::Tensor& tensor)
      : storage_(tensor.storage().getWeakStorageImpl()),
        counter_(tensor.unsafeGetTensorImpl()->version_counter()),
        version_(Version()),
        dtype_(tensor.dtype()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        offset_(tensor.storage_offset()),
        extent_(FactsOf(*tensor.unsafeGetTensorImpl()).extent) {}

  bool dead() const { return storage_.expired(); }
  const void* storage() const { return storage_._unsafe_get_target(); }
  Extent extent() const { return extent_; }

  // Whether it has been written to since the last call.
  bool HasChanged(c10::ArrayRef<void*> written) {
    const uint32_t before = std::exchange(version_, Version());
    return before != version_ ||
           std::find(written.begin(), written.end(), storage()) != written.end();
  }

  // With a version counter of its own. Undefined if the memory is gone.
  at::Tensor View() const {
    c10::Storage storage(storage_.lock());
    if (!storage || storage.nbytes() == 0) return {};
    const c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU
                                                             : c10::DispatchKey::CUDA);
    at::Tensor view(c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, dtype_));
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset_);
    return view;
  }

 private:
  uint32_t Version() const { return counter_.enabled() ? counter_.current_version() : 0; }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::VariableVersion counter_;
  uint32_t version_;
  caffe2::TypeMeta dtype_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  int64_t offset_;
  Extent extent_;
};

struct Ties {
  std::mutex mutex;
  std::vector<std::array<Side, 2>> pairs;
};

Ties& TheTies() {
  static auto* const ties = new Ties;
  return *ties;
}

}  // namespace

void Tie(const at::Tensor& original, const at::Tensor& copy) {
  // The wrappers of vmap and grad have no memory of their own.
  if (PlaceOf(*original.unsafeGetTensorImpl()).storage == nullptr ||
      PlaceOf(*copy.unsafeGetTensorImpl()).storage == nullptr)
    return;
  const std::lock_guard lock(TheTies().mutex);
  TheTies().pairs.push_back({Side(original), Side(copy)});
}

bool UpdateTies(c10::ArrayRef<void*> written_storages) {
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;  // Target and source.
  bool any = false;
  {
    const std::lock_guard lock(TheTies().mutex);
    auto& pairs = TheTies().pairs;
    std::erase_if(pairs, [](const auto& pair) { return pair[0].dead() || pair[1].dead(); });
    any = !pairs.empty();
    for (auto& [original, copy] : pairs) {
      const bool original_changed = original.HasChanged(written_storages);
      if (copy.HasChanged(written_storages)) {
        copies.emplace_back(original.View(), copy.View());
      } else if (original_changed) {
        copies.emplace_back(copy.View(), original.View());
      }
    }
  }
  if (copies.empty()) return any;
  const Unwatched unwatched;
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const c10::InferenceMode no_versions;
  for (const auto& [target, source] : copies) {
    if (target.defined() && source.defined()) target.copy_(source);
  }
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
