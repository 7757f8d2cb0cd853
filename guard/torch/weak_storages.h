// Drops devguard's weak references to storages without running Python.
//
// Before torch 2.10 a storage's Python object lives until the last weak reference goes, and its
// finalizers may then call torch or wait for the GIL. That must not happen under a lock, in the
// middle of a table's update, or in a callback from CUDA. So such a reference waits here.
#ifndef DEVGUARD_GUARD_TORCH_WEAK_STORAGES_H_
#define DEVGUARD_GUARD_TORCH_WEAK_STORAGES_H_

#include <c10/core/StorageImpl.h>

#include <vector>

#include "guard/abi/locks.h"
#include "guard/compat/torch_versions.h"

namespace devguard {

class WeakStorages {
 public:
  // On any thread, and under any lock.
  static void Drop(c10::StorageImpl* storage) {
    // A live storage may die on another thread at this very moment, and keep its Python object.
    if (!compat::MayOutliveInPython(*storage)) [[likely]]
      return c10::raw::weak_intrusive_ptr::decref(storage);
    const std::lock_guard lock(Get().mutex_);
    Get().waiting_.push_back(storage);
  }

  // Where any Python may run.
  static void DropWaiting() {
    std::vector<c10::StorageImpl*> storages;
    {
      const std::lock_guard lock(Get().mutex_);
      storages.swap(Get().waiting_);
    }
    for (c10::StorageImpl* storage : storages) c10::raw::weak_intrusive_ptr::decref(storage);
  }

 private:
  static WeakStorages& Get() {
    static auto* const storages = new WeakStorages;
    return *storages;
  }

  Mutex mutex_;
  std::vector<c10::StorageImpl*> waiting_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_WEAK_STORAGES_H_
