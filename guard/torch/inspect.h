// Reads tensors without running an operator or any Python code. Any thread.
#ifndef DEVGUARD_GUARD_TORCH_INSPECT_H_
#define DEVGUARD_GUARD_TORCH_INSPECT_H_

#include <ATen/core/Tensor.h>
#include <c10/core/TensorImpl.h>

#include "guard/abi/torch_api.h"

namespace devguard {

inline at::Tensor Handle(c10::TensorImpl& tensor) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(&tensor));
}

// Dense, with its own memory and real sizes.
bool IsPlain(const c10::TensorImpl& tensor);
Device DeviceOf(const c10::TensorImpl& tensor);
size_t DeviceOffset();  // See TorchApi.
Place PlaceOf(const c10::TensorImpl& tensor);
TensorFacts FactsOf(const c10::TensorImpl& tensor);
Sharing SharingOf(c10::TensorImpl& tensor);
bool MakeReadable(const c10::TensorImpl& tensor, Readable& readable);  // See TorchApi.
// How many owners the storage has, not counting the Python wrapper that torch may keep for it.
size_t Users(const c10::Storage& storage);

// Memory from numpy, a mapped file or another process has users that torch does not count.
bool HasOwnHostMemory(const c10::Storage& storage);

c10::Device ToTorch(Device device);
Device FromTorch(c10::Device device);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_INSPECT_H_
