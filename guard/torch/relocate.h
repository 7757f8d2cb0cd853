// Moves lasting state to another device in place, so that it keeps its identity and its ties.
// The caller keeps other threads from starting to use the tensors: in Python, by holding the GIL.
#ifndef DEVGUARD_GUARD_TORCH_RELOCATE_H_
#define DEVGUARD_GUARD_TORCH_RELOCATE_H_

#include <ATen/core/Tensor.h>

#include <vector>

namespace devguard {

inline at::Tensor Handle(c10::TensorImpl& tensor) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(&tensor));
}

bool CanRelocate(c10::TensorImpl& tensor, size_t sharers);

// Throws before it has changed any tensor.
void Relocate(std::vector<at::Tensor> tensors, c10::Device device);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_RELOCATE_H_
