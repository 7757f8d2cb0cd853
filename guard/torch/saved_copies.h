// When a repair copies an operand, autograd saves the copy. A write to the original through `.data`
// would have reached the gradient, so the copy gets it before the backward pass. Thread-safe.
#ifndef DEVGUARD_GUARD_TORCH_SAVED_COPIES_H_
#define DEVGUARD_GUARD_TORCH_SAVED_COPIES_H_

#include <ATen/core/Tensor.h>

namespace devguard {

// For as long as autograd keeps `copy`. Neither is kept alive.
void FollowOriginal(const at::Tensor& original, const at::Tensor& copy);

void NoteWriteToOriginal(void* storage);

void UpdateSavedCopies();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_SAVED_COPIES_H_
