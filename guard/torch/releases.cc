#include "guard/torch/releases.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <typeinfo>

#include "guard/torch/watchers.h"

namespace devguard {
namespace {

std::atomic<ReleaseListener> release_listener = nullptr;

struct ListenedStorage final : c10::StorageImpl {
  ListenedStorage() : StorageImpl(use_byte_size_t(), 0, c10::DataPtr(), nullptr, false) {}

  void release_resources() override {
    release_listener.load()(
        this, new (std::nothrow) c10::DataPtr(std::move(_mutable_data_ptr_no_checks())));
    StorageImpl::release_resources();
  }
};
static_assert(sizeof(ListenedStorage) == sizeof(c10::StorageImpl));

void*& VirtualTableOf(c10::StorageImpl& storage) { return *reinterpret_cast<void**>(&storage); }

// What this thread's resize has freed.
constinit thread_local void* freed_context = nullptr;
void NoteFreed(void* context) { freed_context = context; }

}  // namespace

bool OwnsMemory(const c10::StorageImpl& storage) {
  // numpy() makes the size of a pinned storage final.
  return storage.allocator() != nullptr &&
         (storage.resizable() || storage.device_type() == c10::kCPU);
}

void WatchRelease(c10::StorageImpl& storage, ReleaseListener listener) {
  static auto* const model = new ListenedStorage;
  release_listener = listener;
  if (typeid(storage) == typeid(c10::StorageImpl))
    std::atomic_ref(VirtualTableOf(storage)).store(VirtualTableOf(*model));
}

void RunResize(c10::StorageImpl& storage, void (*work)(void* data), void* data) {
  c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
  void* const address = memory.get();
  const c10::Device device = memory.device();
  const c10::DeleterFnPtr deleter = memory.get_deleter();
  if (!memory.compare_exchange_deleter(deleter, NoteFreed)) return work(data);
  const auto settle = c10::make_scope_exit([&] {
    if (memory.compare_exchange_deleter(NoteFreed, deleter)) return;
    release_listener.load()(
        &storage,
        new c10::DataPtr(address, std::exchange(freed_context, nullptr), deleter, device));
  });
  work(data);
}

void MoveInto(const at::Tensor& tensor, c10::DataPtr& memory) {
  const Unwatched unwatched;
  const c10::InferenceMode inference;
  const c10::Storage& own = tensor.storage();
  const c10::Storage kept(c10::Storage::use_byte_size_t(), own.nbytes(), std::exchange(memory, {}));
  const auto give_back = c10::make_scope_exit([&] { memory = std::move(kept.mutable_data_ptr()); });
  const auto bytes_of = [&](const c10::Storage& storage) {
    return at::empty({0}, at::TensorOptions(c10::kByte).device(own.device())).set_(storage);
  };
  bytes_of(kept).copy_(bytes_of(own));
  kept.set_data_ptr_noswap(own.set_data_ptr(std::move(kept.mutable_data_ptr())));
}

}  // namespace devguard
