#include "guard/torch/api.h"

#include <cstdio>

#include "guard/torch/inspect.h"
#include "guard/torch/relocate.h"
#include "guard/torch/repair.h"

namespace devguard {
namespace {

c10::TensorImpl& AsTensor(void* tensor) { return *static_cast<c10::TensorImpl*>(tensor); }
c10::StorageImpl* AsStorage(void* storage) { return static_cast<c10::StorageImpl*>(storage); }

template <typename Work>
bool Attempt(ErrorText* error, const Work& work) {
  const auto fail = [error](const char* what) {
    std::snprintf(error->text, sizeof(error->text), "%s", what);
    return false;
  };
  try {
    work();
    return true;
  } catch (const c10::Error& failure) {
    return fail(failure.what_without_backtrace());
  } catch (const std::exception& failure) {
    return fail(failure.what());
  }
}

constexpr TorchApi kApi = {
    .place = [](void* tensor) { return PlaceOf(AsTensor(tensor)); },
    .describe = [](void* tensor) { return FactsOf(AsTensor(tensor)); },
    .watch = [](void* storage) { c10::raw::weak_intrusive_ptr::incref(AsStorage(storage)); },
    .expired =
        [](void* storage) { return c10::raw::weak_intrusive_ptr::use_count(AsStorage(storage)) == 0; },
    .unwatch = [](void* storage) { c10::raw::weak_intrusive_ptr::decref(AsStorage(storage)); },
    .intercept = Intercept,
    .can_relocate = [](void* tensor) { return CanRelocate(AsTensor(tensor)); },
    .relocate =
        [](void* const* tensors, size_t count, Device device, ErrorText* error) {
          return Attempt(error, [&] {
            std::vector<at::Tensor> handles;
            handles.reserve(count);
            for (void* tensor : c10::ArrayRef(tensors, count)) handles.push_back(Handle(AsTensor(tensor)));
            Relocate(std::move(handles), ToTorch(device));
          });
        },
};

}  // namespace

extern "C" [[gnu::visibility("default")]] const TorchApi* devguard_torch_api(ErrorText* error) {
  return Attempt(error, RegisterRepairFallback) ? &kApi : nullptr;
}

}  // namespace devguard
