#include "guard/simulator/sparse.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

namespace devguard::simulator {
namespace {

at::SparseTensorImpl& AsCoo(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl& AsCompressed(const at::Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

}  // namespace

bool IsSparse(const at::Tensor& tensor) {
  return tensor.is_sparse() || tensor.unsafeGetTensorImpl()->is_sparse_compressed();
}

at::Tensor SparseLike(const at::Tensor& model, c10::Device device, ConvertPart convert) {
  // A new COO tensor is on the current device.
  const c10::DeviceGuard current(device);
  const c10::DispatchKeySet keys(model.options().device(device).computeDispatchKey());
  at::Tensor tensor = model.is_sparse()
                          ? at::detail::make_tensor<at::SparseTensorImpl>(keys, model.dtype())
                          : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                                keys, device, model.layout(), model.dtype());
  SetParts(tensor, model, convert);
  return tensor;
}

void SetParts(const at::Tensor& target, const at::Tensor& model, ConvertPart convert) {
  if (model.is_sparse()) {
    const at::SparseTensorImpl& from = AsCoo(model);
    at::SparseTensorImpl& to = AsCoo(target);
    to.raw_resize_(from.sparse_dim(), from.dense_dim(), model.sizes());
    to.set_indices_and_values_unsafe(convert(from.indices()), convert(from.values()));
    to.set_coalesced(from.coalesced());
  } else {
    const at::SparseCsrTensorImpl& from = AsCompressed(model);
    AsCompressed(target).set_member_tensors(convert(from.compressed_indices()),
                                            convert(from.plain_indices()), convert(from.values()),
                                            model.sizes());
  }
}

}  // namespace devguard::simulator
