// Moves parameters, buffers and optimizer state to another device in place, so that each tensor
// keeps its identity and its aliases. The caller keeps other threads from starting to use the
// tensors: in Python, by holding the GIL.
#ifndef DEVGUARD_GUARD_TORCH_RELOCATE_H_
#define DEVGUARD_GUARD_TORCH_RELOCATE_H_

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

namespace devguard {

bool CanRelocate(c10::TensorImpl& tensor, size_t sharers);

class Relocation {
 public:
  // Moves the tensors and their gradients. Throws before it has changed any.
  Relocation(std::vector<at::Tensor> tensors, c10::Device device);
  // Gives each tensor memory of its own, where it is.
  explicit Relocation(std::vector<at::Tensor> tensors);

  // Returns false, and changes nothing, if a graph or another thread has begun to use one of them.
  bool Undo();

 private:
  struct Before {
    at::Tensor data;
    size_t users;
  };

  void Replace(c10::function_ref<at::Tensor(const at::Tensor&)> copy);

  std::vector<at::Tensor> tensors_;
  std::vector<Before> before_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_RELOCATE_H_
