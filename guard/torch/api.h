// The whole interface of the part that is compiled against the user's torch. Tensors cross it as
// untyped TensorImpl pointers, and no exception crosses it.
#ifndef DEVGUARD_GUARD_TORCH_API_H_
#define DEVGUARD_GUARD_TORCH_API_H_

#include <cstddef>

#include "guard/core/tensor_facts.h"

namespace devguard {

struct OperatorCall {
  const char* name;  // "aten::add_"
  Operand* operands;
  size_t count;
  bool is_view;
  bool move_results = false;  // A planner sets this to have new results sent to `result_device`.
  Device result_device;
};

// Called on the operator's thread, usually without the GIL, above autograd and autocast.
class Planner {
 public:
  enum Verdict : uint8_t {
    kRun,    // As it is.
    kMove,   // With each operand at its destination, and writes copied back.
    kAbort,  // Throw without running it.
    kTry,    // As it is, and ask RepairAfter if that throws.
  };
  virtual Verdict Plan(OperatorCall& call) noexcept = 0;

  // Whether to run the operator again, as for kMove.
  virtual bool RepairAfter(const char* /*error*/) noexcept { return false; }

 protected:
  ~Planner() = default;
};

struct ErrorText {
  char text[512];
};

// The storage of a call's result. Both fields are empty unless it is on a GPU.
struct Sighting {
  void* made = nullptr;  // Set if the call has certainly made it. It is watched from now on.
  bool known = false;    // It was being watched already.
};

struct TorchApi {
  Place (*place)(void* tensor);
  Device (*device)(void* tensor);
  bool (*requires_grad)(void* tensor);
  Sighting (*watch_if_new)(void* result);

  TensorFacts (*describe)(void* tensor);
  bool (*is_pinned)(const void* data);

  void (*watch)(void* storage);
  bool (*unwatch_if_dead)(void* storage);
  void (*unwatch)(void* storage);

  // Shows this thread's outermost operators to `planner`, or to nobody if it is null. Returns the
  // previous planner.
  Planner* (*intercept)(Planner* planner);

  // The devices of the gradients that the running backward node has to return. Returns their
  // number, which may be more than `capacity`.
  size_t (*gradient_devices)(Device* devices, size_t capacity);

  // Whether the tensor can change device without leaving an alias or a graph behind, if it goes
  // as one of `sharers` tensors on its storage.
  bool (*can_relocate)(void* tensor, size_t sharers);
  // Moves all of the tensors and their gradients in place, or none of them.
  bool (*relocate)(void* const* tensors, size_t count, Device device, ErrorText* error);
};

// The one exported symbol. Null on failure.
extern "C" [[gnu::visibility("default")]] const TorchApi* devguard_torch_api(ErrorText* error);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_API_H_
