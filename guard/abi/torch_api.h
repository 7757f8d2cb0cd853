// The whole interface of the part that is compiled against the user's torch. Tensors cross it as
// untyped TensorImpl pointers, and no exception crosses it.
#ifndef DEVGUARD_GUARD_ABI_TORCH_API_H_
#define DEVGUARD_GUARD_ABI_TORCH_API_H_

#include <array>
#include <cstddef>

#include "guard/abi/accesses.h"
#include "guard/abi/elements.h"
#include "guard/abi/tensor_facts.h"

namespace devguard {

struct ErrorText {
  char text[512];
};

// What sees a thread's operators run.
struct Watchers {
  bool saved_tensor_hooks = false;  // As in a checkpointed function.
  bool recorder = false;            // The JIT tracer or a dispatch mode.
  bool tracer = false;              // A recorder that builds a graph, to be run later.

  bool any() const { return saved_tensor_hooks || recorder; }
};

class OperatorCall {
 public:
  // Runs it where no watcher sees it, on copies of what it writes. Returns whether torch refuses.
  virtual bool RefusesRehearsal(ErrorText* error) noexcept = 0;

  const char* name = "";  // "aten::add_"
  Operand* operands = nullptr;
  size_t count = 0;
  Watchers watchers;
  bool is_view = false;
  bool is_composite = false;  // It only calls other operators.
  bool returns_tensors = false;
  bool random = false;
  bool training = true;  // False if an argument says that it leaves running statistics alone.

  // A planner sets these for kMove.
  bool move_results = false;  // Send new results to `result_device`.
  Device result_device;
  bool copy_results = false;  // The result must be new memory, even if nothing has to move.

 protected:
  ~OperatorCall() = default;
};

// Called on the operator's thread, usually without the GIL, above autograd and autocast.
class Planner {
 public:
  enum Verdict : uint8_t {
    kRun,      // As it is.
    kMove,     // With each operand at its destination, and writes copied back.
    kAbort,    // Throw without running it.
    kTry,      // As it is, and ask RepairAfter if that throws.
    kDescend,  // As it is, and show the planner the operators that it calls.
  };
  virtual Verdict Plan(OperatorCall& call) noexcept = 0;

  // Whether to run the operator again, as for kMove.
  virtual bool RepairAfter(const char* /*error*/) noexcept { return false; }

 protected:
  ~Planner() = default;
};

// The storage of a call's result. Both fields are empty unless it is on a GPU.
struct SeenStorage {
  void* made = nullptr;  // Set if the call has certainly made it. It is watched from now on.
  bool known = false;    // It was being watched already.
};

// A tensor whose values can be read straight from its memory.
struct Readable {
  static constexpr int64_t kNoVersion = -1;  // As in inference mode.

  Elements elements;
  Extent extent;
  int64_t version = kNoVersion;  // It grows with each write.
};

struct GpuStorage {
  int64_t bytes = 0;  // 0 if it has been freed, or is not on a GPU.
  int gpu = 0;
  uintptr_t address = 0;
};

struct AllocatorUsage {
  int64_t allocated = 0;
  int64_t reserved = 0;
  int64_t peak = 0;
};

// Who else can reach a tensor or its memory.
struct Sharing {
  size_t users = 0;            // The tensors on its storage, itself included.
  bool is_foreign = false;     // The memory is numpy's, a mapped file's or another process's.
  bool is_part = false;        // It has fewer elements than its storage.
  bool is_referenced = false;  // A view, a graph or a running operator refers to it.
  bool is_leaf = false;
};

struct AutogradFacts {
  void* gradient = nullptr;
  bool has_graph = false;
};

struct TorchApi {
  // Of the two bytes of a TensorImpl that hold its device. Equal bytes mean equal devices.
  size_t device_offset;

  Place (*place)(void* tensor);
  Device (*device)(void* tensor);
  bool (*requires_grad)(void* tensor);
  SeenStorage (*watch_if_new)(void* result);

  TensorFacts (*describe)(void* tensor);
  Sharing (*sharing)(void* tensor);  // Of a CPU tensor.
  bool (*is_pinned)(const void* data);
  // False for a tensor that is empty, not dense, of another type, or wrapped by a transform.
  bool (*make_readable)(void* tensor, Readable* readable);
  AutogradFacts (*autograd_facts)(void* tensor);
  // The dense tensors that hold a sparse one's indices and values. The rest are null.
  std::array<void*, 3> (*sparse_parts)(void* tensor);
  // The tensor in a SavedVariable. Null if this torch shows that to Python.
  void* (*saved_data)(void* saved_variable);
  GpuStorage (*describe_storage)(void* storage);  // It must be alive or watched.
  // Zeros unless the allocator is torch's own for CUDA. Null if this torch only tells Python.
  AllocatorUsage (*allocator_usage)(int gpu);

  void (*watch)(void* storage);
  bool (*is_alive)(void* storage);  // It must be watched.
  bool (*unwatch_if_dead)(void* storage);
  void (*unwatch)(void* storage);
  void (*drop_unwatched)();  // Runs the Python that those two have put off. See weak_storages.h.

  // Shows this thread's outermost operators to `planner`, or to nobody if it is null. Returns the
  // previous planner.
  Planner* (*intercept)(Planner* planner);

  // The same for the time of work(data). It also reaches into a dispatch mode's handler, where
  // torch hides operators from everything above the mode.
  void (*run_intercepted)(Planner* planner, void (*work)(void* data), void* data);

  Watchers (*watchers)();
  // Runs work(data) where no watcher sees it.
  void (*run_unwatched)(void (*work)(void* data), void* data);
  // Whether any overload of this aten operator draws random numbers.
  bool (*is_random)(const char* name);

  // See ties.h. A tensor can be tied if only torch's own calls can write to its memory.
  bool (*can_tie)(void* tensor);
  bool (*is_tied)(void* tensor, void* ignored_copy);
  bool (*tie)(void* original, void* copy, ErrorText* error);
  bool (*update_ties)(void* const* written_storages, size_t count, bool* any_left,
                      ErrorText* error);
  // See saved_copies.h.
  void (*note_write)(void* storage);
  bool (*update_saved_copies)(ErrorText* error);

  // See accesses.h and allocations.h. Null switches them off. The sink must outlive the process.
  bool (*observe_operators)(const AccessSink* sink, ErrorText* error);
  bool (*observe_allocations)(const AccessSink* sink, ErrorText* error);
  // For a read that no operator makes. It is reported as that of an operator with this name.
  void (*report_read)(void* tensor, const char* name);
  TorchStream (*current_stream)(int gpu, const AccessSink* sink);  // -1 is the current GPU.

  // See releases.h. The first also takes a storage that is only watched.
  uintptr_t (*data_of)(void* storage);
  bool (*owns_memory)(void* storage);
  void (*watch_release)(void* storage, ReleaseListener listener);
  void (*run_resize)(void* storage, void (*work)(void* data), void* data);
  void (*drop_memory)(void* memory);
  bool (*move_into)(void* tensor, void* memory, ErrorText* error);

  // See muting.h.
  void (*show_all_operators)();

  // Whether this thread is running a part of a backward pass.
  bool (*in_backward)();
  // The devices of the gradients that the running backward node has to return. Returns their
  // number, which may be more than `capacity`.
  size_t (*gradient_devices)(Device* devices, size_t capacity);

  // Whether the tensor can change device without leaving an alias or a graph behind, if it goes
  // as one of `sharers` tensors on its storage.
  bool (*can_relocate)(void* tensor, size_t sharers);
  // Moves all of the tensors and their gradients in place, and keeps the old data for an undo.
  // Returns null if it has moved none.
  void* (*relocate)(void* const* tensors, size_t count, Device device);
  // The same, but each tensor stays on its device, and gets memory of its own.
  void* (*separate)(void* const* tensors, size_t count);
  // Returns whether the tensors are back where they were.
  bool (*end_relocation)(void* relocation, bool undo);
};

// The one exported symbol. Null on failure.
extern "C" [[gnu::visibility("default")]] const TorchApi* devguard_torch_api(ErrorText* error);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ABI_TORCH_API_H_
