#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdio>
#include <memory>

#include "guard/abi/torch_api.h"
#include "guard/compat/torch_versions.h"
#include "guard/torch/accesses.h"
#include "guard/torch/allocations.h"
#include "guard/torch/inspect.h"
#include "guard/torch/muting.h"
#include "guard/torch/releases.h"
#include "guard/torch/relocate.h"
#include "guard/torch/repair.h"
#include "guard/torch/saved_copies.h"
#include "guard/torch/ties.h"
#include "guard/torch/watchers.h"
#include "guard/torch/weak_storages.h"

namespace devguard {
namespace {

c10::TensorImpl& AsTensor(void* tensor) { return *static_cast<c10::TensorImpl*>(tensor); }
c10::StorageImpl* AsStorage(void* storage) { return static_cast<c10::StorageImpl*>(storage); }

[[gnu::hot]] void Watch(void* storage) { c10::raw::weak_intrusive_ptr::incref(AsStorage(storage)); }

[[gnu::hot]] bool UnwatchIfDead(void* storage) {
  const bool dead = c10::raw::weak_intrusive_ptr::use_count(AsStorage(storage)) == 0;
  if (dead) WeakStorages::Drop(AsStorage(storage));
  return dead;
}

// A new storage has a second user if autograd has saved the result, as for relu, or if the result
// is a view of a temporary, as for linear.
bool OnlyAutogradShares(const c10::TensorImpl& result) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(result.autograd_meta());
  if (meta == nullptr) return false;
  if (!meta->is_view_) return meta->grad_fn_ != nullptr;
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(*meta);
  return view.has_bw_view() && view.get_backward_view().base_.use_count() == 1;
}

[[gnu::hot]] SeenStorage WatchIfNew(void* result) {
  const c10::TensorImpl& impl = AsTensor(result);
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || storage->device_type() != c10::kCUDA) return {};
  auto borrowed = c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage);
  const bool shared = borrowed.use_count() > 1;
  const bool watched = borrowed.weak_use_count() > 1;
  borrowed.release();
  if (watched || (shared && !OnlyAutogradShares(impl))) return {.known = watched};
  c10::raw::weak_intrusive_ptr::incref(storage);
  return {.made = storage};
}

[[gnu::hot, gnu::flatten]] Place PlaceOfHandle(void* tensor) { return PlaceOf(AsTensor(tensor)); }
[[gnu::hot]] Device DeviceOfHandle(void* tensor) { return DeviceOf(AsTensor(tensor)); }
[[gnu::hot]] TensorFacts DescribeHandle(void* tensor) { return FactsOf(AsTensor(tensor)); }
[[gnu::hot]] bool MakeHandleReadable(void* tensor, Readable* readable) {
  return MakeReadable(AsTensor(tensor), *readable);
}
[[gnu::hot]] bool RequiresGrad(void* tensor) { return AsTensor(tensor).requires_grad(); }

AutogradFacts AutogradFactsOf(void* tensor) {
  const auto* meta =
      static_cast<const torch::autograd::AutogradMeta*>(AsTensor(tensor).autograd_meta());
  if (meta == nullptr) return {};
  return {meta->grad_.defined() ? meta->grad_.unsafeGetTensorImpl() : nullptr,
          meta->grad_fn_ != nullptr};
}

std::array<void*, 3> SparsePartsOf(void* handle) {
  const auto parts = [](const auto&... part) {
    return std::array<void*, 3>{part.unsafeGetTensorImpl()...};
  };
  c10::TensorImpl* tensor = &AsTensor(handle);
  if (const auto* coo = dynamic_cast<at::SparseTensorImpl*>(tensor))
    return parts(coo->indices(), coo->values());
  if (const auto* csr = dynamic_cast<at::SparseCsrTensorImpl*>(tensor))
    return parts(csr->compressed_indices(), csr->plain_indices(), csr->values());
  return {};
}

GpuStorage DescribeStorage(void* handle) {
  c10::StorageImpl* storage = AsStorage(handle);
  if (c10::raw::weak_intrusive_ptr::use_count(storage) == 0 || storage->device_type() != c10::kCUDA)
    return {};
  return {storage->sym_nbytes().maybe_as_int().value_or(0), storage->device().index(),
          reinterpret_cast<uintptr_t>(storage->_mutable_data_ptr_no_checks().get())};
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

AllocatorUsage UsageOfAllocator(int gpu) {
  AllocatorUsage usage;
  ErrorText ignored;
  Attempt(&ignored, [&] {
    const auto stats = compat::AllocatorStats(static_cast<c10::DeviceIndex>(gpu));
    usage = {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
             stats.allocated_bytes[0].peak};
  });
  return usage;
}

template <typename... Destination>
void* RelocateHandles(void* const* tensors, size_t count, Destination... device) {
  Relocation* relocation = nullptr;
  ErrorText ignored;
  Attempt(&ignored, [&] {
    std::vector<at::Tensor> handles;
    handles.reserve(count);
    for (void* tensor : c10::ArrayRef(tensors, count)) handles.push_back(Handle(AsTensor(tensor)));
    relocation = new Relocation(std::move(handles), ToTorch(device)...);
  });
  return relocation;
}

bool EndRelocation(void* handle, bool undo) {
  const std::unique_ptr<Relocation> relocation(static_cast<Relocation*>(handle));
  bool undone = false;
  ErrorText ignored;
  if (undo) Attempt(&ignored, [&] { undone = relocation->Undo(); });
  return undone;
}

// torch makes a storage's size final once numpy, a file or another process shares it.
bool CanTie(void* tensor) {
  const Place place = PlaceOf(AsTensor(tensor));
  return place.storage != nullptr && AsStorage(place.storage)->resizable() &&
         (place.device.is_cuda() || HasOwnHostMemory(AsTensor(tensor).unsafe_storage()));
}

TorchApi api = {
    .place = PlaceOfHandle,
    .device = DeviceOfHandle,
    .requires_grad = RequiresGrad,
    .watch_if_new = WatchIfNew,
    .describe = DescribeHandle,
    .sharing = [](void* tensor) { return SharingOf(AsTensor(tensor)); },
    .is_pinned =
        [](const void* data) {
          bool pinned = false;
          ErrorText ignored;
          Attempt(&ignored, [&] { pinned = at::detail::getCUDAHooks().isPinnedPtr(data); });
          return pinned;
        },
    .make_readable = MakeHandleReadable,
    .autograd_facts = AutogradFactsOf,
    .sparse_parts = SparsePartsOf,
    .saved_data = compat::kPythonSeesSavedData ? nullptr : compat::SavedData,
    .describe_storage = DescribeStorage,
    .allocator_usage = compat::kHasAllocatorStats ? UsageOfAllocator : nullptr,
    .watch = Watch,
    .is_alive =
        [](void* storage) {
          return c10::raw::weak_intrusive_ptr::use_count(AsStorage(storage)) > 0;
        },
    .unwatch_if_dead = UnwatchIfDead,
    .unwatch = [](void* storage) { WeakStorages::Drop(AsStorage(storage)); },
    .drop_unwatched = WeakStorages::DropWaiting,
    .intercept = Intercept,
    .run_intercepted = RunIntercepted,
    .watchers = CurrentWatchers,
    .run_unwatched =
        [](void (*work)(void* data), void* data) {
          const Unwatched unwatched;
          work(data);
        },
    .is_random =
        [](const char* name) {
          bool random = true;
          ErrorText ignored;
          Attempt(&ignored, [&] { random = IsRandomOperator(name); });
          return random;
        },
    .can_tie = CanTie,
    .is_tied = [](void* tensor,
                  void* ignored_copy) { return IsTied(AsTensor(tensor), ignored_copy); },
    .tie =
        [](void* original, void* copy, ErrorText* error) {
          return Attempt(error, [&] { Tie(Handle(AsTensor(original)), Handle(AsTensor(copy))); });
        },
    .update_ties =
        [](void* const* written, size_t count, bool* any_left, ErrorText* error) {
          return Attempt(error, [&] { *any_left = UpdateTies({written, count}); });
        },
    .note_write = NoteWriteToOriginal,
    .update_saved_copies = [](ErrorText* error) { return Attempt(error, UpdateSavedCopies); },
    .observe_operators =
        [](const AccessSink* sink, ErrorText* error) {
          return Attempt(error, [&] { ObserveOperators(sink); });
        },
    .observe_allocations =
        [](const AccessSink* sink, ErrorText* error) {
          return Attempt(error, [&] { ObserveAllocations(sink); });
        },
    .report_read = [](void* tensor, const char* name) { ReportRead(AsTensor(tensor), name); },
    .current_stream =
        [](int gpu, const AccessSink* sink) {
          return CurrentStreamOf({c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)}, *sink);
        },
    .data_of =
        [](void* storage) {
          return reinterpret_cast<uintptr_t>(
              AsStorage(storage)->_mutable_data_ptr_no_checks().get());
        },
    .owns_memory = [](void* storage) { return OwnsMemory(*AsStorage(storage)); },
    .watch_release = [](void* storage,
                        ReleaseListener listener) { WatchRelease(*AsStorage(storage), listener); },
    .run_resize = [](void* storage, void (*work)(void* data),
                     void* data) { RunResize(*AsStorage(storage), work, data); },
    .drop_memory = [](void* memory) { delete static_cast<c10::DataPtr*>(memory); },
    .move_into =
        [](void* tensor, void* memory, ErrorText* error) {
          return Attempt(error, [&] {
            MoveInto(Handle(AsTensor(tensor)), *static_cast<c10::DataPtr*>(memory));
          });
        },
    .show_all_operators = ShowAllOperators,
    .in_backward = [] { return torch::autograd::get_current_graph_task_id() != -1; },
    .gradient_devices = GradientDevices,
    .can_relocate = [](void* tensor,
                       size_t sharers) { return CanRelocate(AsTensor(tensor), sharers); },
    .relocate = RelocateHandles<Device>,
    .separate = RelocateHandles<>,
    .end_relocation = EndRelocation,
};

}  // namespace

const TorchApi* devguard_torch_api(ErrorText* error) {
  const auto start = [] {
    RegisterRepairFallback();
    api.device_offset = DeviceOffset();
  };
  return Attempt(error, start) ? &api : nullptr;
}

}  // namespace devguard
