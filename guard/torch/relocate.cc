#include "guard/torch/relocate.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "guard/torch/inspect.h"

namespace devguard {
namespace {

// Memory that numpy, a mapped file or another process also sees is not resizable, or has no
// allocator of its own.
bool OwnsMemory(const c10::TensorImpl& tensor) {
  if (PlaceOf(tensor).storage == nullptr || tensor.is_meta()) return false;
  const c10::Storage& storage = tensor.unsafe_storage();
  return storage.use_count() == 1 && storage.resizable() && storage.allocator() != nullptr;
}

}  // namespace

bool CanRelocate(c10::TensorImpl& tensor) {
  // Views, graphs and running operators all count as owners.
  if (!FactsOf(tensor).sole_owner || !OwnsMemory(tensor) || !Handle(tensor).is_leaf()) return false;
  return !tensor.grad().defined() || OwnsMemory(*tensor.grad().unsafeGetTensorImpl());
}

void Relocate(std::vector<at::Tensor> tensors, c10::Device device) {
  for (size_t i = 0, count = tensors.size(); i < count; ++i) {
    if (at::Tensor grad = tensors[i].grad(); grad.defined()) tensors.push_back(std::move(grad));
  }
  // The state outlives whatever transform or mode the failing call runs under.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
  std::vector<at::Tensor> copies;
  copies.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    const c10::InferenceMode same_kind(tensor.is_inference());
    const c10::NoGradGuard no_grad;
    copies.push_back(tensor.to(device));
  }
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].set_data(copies[i]);
}

}  // namespace devguard
