// A sparse tensor is a few dense ones: its indices and its values. So it crosses between the
// simulated GPU and the CPU's kernels part by part.
#ifndef DEVGUARD_GUARD_SIMULATOR_SPARSE_H_
#define DEVGUARD_GUARD_SIMULATOR_SPARSE_H_

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace devguard::simulator {

using ConvertPart = c10::function_ref<at::Tensor(const at::Tensor& part)>;

// In the COO layout or in a compressed one.
bool IsSparse(const at::Tensor& tensor);

// A tensor like `model` on `device`, made of its converted parts.
at::Tensor SparseLike(const at::Tensor& model, c10::Device device, ConvertPart convert);

// Gives `target` the shape of `model`, and its converted parts.
void SetParts(const at::Tensor& target, const at::Tensor& model, ConvertPart convert);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_SPARSE_H_
