#include "guard/torch/relocate.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <unordered_map>

#include "guard/torch/inspect.h"

namespace devguard {
namespace {

bool OwnsMemory(const c10::TensorImpl& tensor, size_t sharers) {
  if (PlaceOf(tensor).storage == nullptr || tensor.is_meta()) return false;
  return HasOwnHostMemory(tensor.unsafe_storage()) && Users(tensor.unsafe_storage()) == sharers;
}

// The state outlives whatever transform or mode the failing call runs under.
c10::impl::ForceDispatchKeyGuard PlainDispatch() {
  return {c10::default_included_set, c10::default_excluded_set};
}

// Tensors that share memory go on sharing it.
at::Tensor CopyShared(const at::Tensor& tensor, c10::Device device,
                      std::unordered_map<c10::StorageImpl*, c10::Storage>& copies) {
  c10::Storage& copy = copies[tensor.storage().unsafeGetStorageImpl()];
  if (!copy) copy = tensor.new_empty({0}, c10::kByte).set_(tensor.storage()).to(device).storage();
  return tensor.new_empty({0}, device)
      .set_(copy, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

}  // namespace

bool CanRelocate(c10::TensorImpl& tensor, size_t sharers) {
  // Views, graphs and running operators all hold a reference.
  if (c10::raw::intrusive_ptr::use_count(&tensor) != 1 || !OwnsMemory(tensor, sharers))
    return false;
  const at::Tensor handle = Handle(tensor);
  if (!handle.is_leaf() || handle.is_conj() || handle.is_neg()) return false;
  return !tensor.grad().defined() || OwnsMemory(*tensor.grad().unsafeGetTensorImpl(), 1);
}

Relocation::Relocation(std::vector<at::Tensor> tensors, c10::Device device)
    : tensors_(std::move(tensors)) {
  for (size_t i = 0, count = tensors_.size(); i < count; ++i) {
    if (at::Tensor grad = tensors_[i].grad(); grad.defined()) tensors_.push_back(std::move(grad));
  }
  std::unordered_map<c10::StorageImpl*, c10::Storage> shared;
  Replace([&](const at::Tensor& tensor) {
    return Users(tensor.storage()) > 1 ? CopyShared(tensor, device, shared) : tensor.to(device);
  });
}

Relocation::Relocation(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {
  Replace([](const at::Tensor& tensor) { return tensor.clone(); });
}

void Relocation::Replace(c10::function_ref<at::Tensor(const at::Tensor&)> copy) {
  const auto plain = PlainDispatch();
  std::vector<at::Tensor> copies;
  copies.reserve(tensors_.size());
  for (const at::Tensor& tensor : tensors_) {
    const c10::InferenceMode same_kind(tensor.is_inference());
    const c10::NoGradGuard no_grad;
    copies.push_back(copy(tensor));
  }
  for (const at::Tensor& tensor : tensors_) {
    const c10::InferenceMode same_kind(tensor.is_inference());
    before_.push_back({tensor.variable_data(), tensor.use_count()});
  }
  for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].set_data(copies[i]);
}

bool Relocation::Undo() {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].use_count() > before_[i].users) return false;
  }
  const auto plain = PlainDispatch();
  for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].set_data(before_[i].data);
  return true;
}

}  // namespace devguard
