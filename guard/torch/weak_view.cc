#include "guard/torch/weak_view.h"

#include <c10/core/InferenceMode.h>

#include "guard/torch/inspect.h"
#include "guard/torch/watchers.h"

namespace devguard {

WeakView::WeakView(const at::Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()),
      counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      dtype_(tensor.dtype()),
      sizes_(tensor.sizes()),
      strides_(tensor.strides()),
      offset_(tensor.storage_offset()),
      extent_(FactsOf(*tensor.unsafeGetTensorImpl()).extent) {}

at::Tensor WeakView::Lock() const {
  c10::Storage storage(storage_.lock());
  if (!storage || static_cast<int64_t>(storage.nbytes()) < extent_.end) return {};
  const c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU
                                                           : c10::DispatchKey::CUDA);
  at::Tensor view(c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, dtype_));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset_);
  return view;
}

void CopyUnseen(const std::vector<std::pair<at::Tensor, at::Tensor>>& copies) {
  if (copies.empty()) return;
  const Unwatched unwatched;
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const c10::InferenceMode no_versions;
  for (const auto& [target, source] : copies) {
    if (target.defined() && source.defined()) target.copy_(source);
  }
}

}  // namespace devguard
