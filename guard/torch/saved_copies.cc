#include "guard/torch/saved_copies.h"

#include <algorithm>
#include <unordered_map>

#include "guard/abi/locks.h"
#include "guard/torch/inspect.h"
#include "guard/torch/watchers.h"
#include "guard/torch/weak_view.h"

namespace devguard {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct SavedCopy {
  WeakView original;
  WeakView copy;
  uint32_t version;
  // Set if autograd would have saved the tensor itself, and so would see `tensor.data = other`.
  std::optional<WeakTensor> tensor;
};

struct CopiesOfStorage {
  std::vector<SavedCopy> copies;
  bool written = false;
};

struct SavedCopyTable {
  // Dropping them can run Python, so that is for the caller to do once it has left the lock.
  void TakeDead(std::vector<SavedCopy>& dead) {
    count = 0;
    for (auto& [storage, entry] : by_storage) {
      MoveOut(entry.copies, dead, [](const SavedCopy& saved) { return saved.copy.dead(); });
      count += entry.copies.size();
    }
    std::erase_if(by_storage, [](const auto& entry) { return entry.second.copies.empty(); });
    sweep_at = 2 * count + 64;
  }

  Mutex mutex;
  std::unordered_map<const void*, CopiesOfStorage> by_storage;
  size_t count = 0;
  size_t sweep_at = 0;
};

SavedCopyTable& TheSavedCopies() {
  static auto* const table = new SavedCopyTable;
  return *table;
}

// What autograd would read now, if that may differ from the copy.
at::Tensor ChangedValue(const SavedCopy& saved, bool written, const at::Tensor& copy) {
  // After a write that counts a version, the backward pass of a moved original would fail.
  if (saved.original.version() != saved.version) return {};
  const at::Tensor now = saved.tensor ? at::Tensor(saved.tensor->lock()) : at::Tensor();
  if (now.defined() && PlaceOf(*now.unsafeGetTensorImpl()).storage != saved.original.storage())
    return now.sizes() == copy.sizes() ? now.variable_data() : at::Tensor();
  return written ? saved.original.Lock() : at::Tensor();
}

}  // namespace

void FollowOriginal(const at::Tensor& original, const at::Tensor& copy) {
  if (!original.is_cpu() || PlaceOf(*original.unsafeGetTensorImpl()).storage == nullptr ||
      PlaceOf(*copy.unsafeGetTensorImpl()).storage == nullptr)
    return;
  const bool has_views = Users(copy.storage()) > 1;
  if (copy.use_count() == 1 && !has_views) return;
  SavedCopy saved{WeakView(original), WeakView(copy)};
  saved.version = saved.original.version();
  if (!has_views && !CurrentWatchers().saved_tensor_hooks)
    saved.tensor.emplace(original.getIntrusivePtr());

  std::vector<SavedCopy> dead;
  const std::lock_guard lock(TheSavedCopies().mutex);
  SavedCopyTable& table = TheSavedCopies();
  if (++table.count > table.sweep_at) table.TakeDead(dead);
  const void* storage = saved.original.storage();
  table.by_storage[storage].copies.push_back(std::move(saved));
}

void NoteWriteToOriginal(void* storage) {
  const std::lock_guard lock(TheSavedCopies().mutex);
  auto& by_storage = TheSavedCopies().by_storage;
  if (const auto found = by_storage.find(storage); found != by_storage.end())
    found->second.written = true;
}

void UpdateSavedCopies() {
  std::vector<SavedCopy> dead;
  std::vector<CopiesOfStorage> live;
  {
    const std::lock_guard lock(TheSavedCopies().mutex);
    SavedCopyTable& table = TheSavedCopies();
    table.TakeDead(dead);
    for (auto& [storage, entry] : table.by_storage) {
      live.push_back(entry);
      entry.written = false;
    }
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (const CopiesOfStorage& entry : live) {
    for (const SavedCopy& saved : entry.copies) {
      const at::Tensor copy = saved.copy.Lock();
      at::Tensor value = copy.defined() ? ChangedValue(saved, entry.written, copy) : at::Tensor();
      if (value.defined()) copies.emplace_back(copy, std::move(value));
    }
  }
  CopyUnseen(copies);
}

}  // namespace devguard
