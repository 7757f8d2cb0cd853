#include "guard/torch/api.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/autograd/function.h>

#include <cstdio>

#include "guard/torch/inspect.h"
#include "guard/torch/relocate.h"
#include "guard/torch/repair.h"

namespace devguard {
namespace {

c10::TensorImpl& AsTensor(void* tensor) { return *static_cast<c10::TensorImpl*>(tensor); }
c10::StorageImpl* AsStorage(void* storage) { return static_cast<c10::StorageImpl*>(storage); }

[[gnu::hot]] void Watch(void* storage) { c10::raw::weak_intrusive_ptr::incref(AsStorage(storage)); }

[[gnu::hot]] bool UnwatchIfDead(void* storage) {
  const bool dead = c10::raw::weak_intrusive_ptr::use_count(AsStorage(storage)) == 0;
  if (dead) c10::raw::weak_intrusive_ptr::decref(AsStorage(storage));
  return dead;
}

[[gnu::hot]] void* WatchIfNew(void* tensor) {
  const c10::TensorImpl& impl = AsTensor(tensor);
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || storage->device_type() != c10::kCUDA) return nullptr;
  auto borrowed = c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage);
  const bool unique = borrowed.use_count() == 1 && borrowed.weak_use_count() == 1;
  borrowed.release();
  if (!unique) return nullptr;
  c10::raw::weak_intrusive_ptr::incref(storage);
  return storage;
}

size_t GradientDevices(Device* devices, size_t capacity) {
  const auto node = torch::autograd::get_current_node();
  size_t count = 0;
  for (size_t i = 0; node && i < node->num_outputs(); ++i) {
    const auto& edge = node->next_edge(i);
    if (!edge.is_valid()) continue;
    if (count < capacity)
      devices[count] = FromTorch(edge.function->input_metadata(edge.input_nr).device());
    ++count;
  }
  return count;
}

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
    .watch_if_new = WatchIfNew,
    .is_pinned =
        [](const void* data) {
          bool pinned = false;
          ErrorText ignored;
          Attempt(&ignored, [&] { pinned = at::detail::getCUDAHooks().isPinnedPtr(data); });
          return pinned;
        },
    .watch = Watch,
    .unwatch_if_dead = UnwatchIfDead,
    .unwatch = [](void* storage) { c10::raw::weak_intrusive_ptr::decref(AsStorage(storage)); },
    .intercept = Intercept,
    .gradient_devices = GradientDevices,
    .can_relocate = [](void* tensor,
                       size_t sharers) { return CanRelocate(AsTensor(tensor), sharers); },
    .relocate =
        [](void* const* tensors, size_t count, Device device, ErrorText* error) {
          return Attempt(error, [&] {
            std::vector<at::Tensor> handles;
            handles.reserve(count);
            for (void* tensor : c10::ArrayRef(tensors, count))
              handles.push_back(Handle(AsTensor(tensor)));
            Relocate(std::move(handles), ToTorch(device));
          });
        },
};

}  // namespace

const TorchApi* devguard_torch_api(ErrorText* error) {
  return Attempt(error, RegisterRepairFallback) ? &kApi : nullptr;
}

}  // namespace devguard
