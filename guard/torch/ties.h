// Keeps a copy and its original equal, where the program asked for one shared memory on two
// devices. A tie keeps neither alive, and ends when either dies. Thread-safe.
#ifndef DEVGUARD_GUARD_TORCH_TIES_H_
#define DEVGUARD_GUARD_TORCH_TIES_H_

#include <ATen/core/Tensor.h>

namespace devguard {

// The two have the same shape and values now.
void Tie(const at::Tensor& original, const at::Tensor& copy);

// Copies each side that has changed to the other. A change shows in a version counter, or in
// `written`: writes through `.data` count no version. Returns whether any tie is left.
bool UpdateTies(c10::ArrayRef<void*> written_storages);

// Whether any of the tensor's memory has a tied copy, other than the one with this storage.
bool IsTied(const c10::TensorImpl& tensor, void* ignored_copy);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_TIES_H_
