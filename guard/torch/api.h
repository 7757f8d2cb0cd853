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
};

// Called on the operator's thread, usually without the GIL, above autograd and autocast.
class Planner {
 public:
  enum Verdict : uint8_t {
    kRun,    // As it is.
    kMove,   // With each operand at its destination, and writes copied back.
    kAbort,  // Throw without running it.
  };
  virtual Verdict Plan(const OperatorCall& call) noexcept = 0;

 protected:
  ~Planner() = default;
};

struct ErrorText {
  char text[512];
};

struct TorchApi {
  Place (*place)(void* tensor);
  TensorFacts (*describe)(void* tensor);

  void (*watch)(void* storage);
  bool (*expired)(void* storage);
  void (*unwatch)(void* storage);

  // Shows this thread's outermost operators to `planner`, or to nobody if it is null. Returns the
  // previous planner.
  Planner* (*intercept)(Planner* planner);

  // Whether the tensor can change device without leaving an alias or a graph behind.
  bool (*can_relocate)(void* tensor);
  // Moves all of the tensors and their gradients in place, or none of them.
  bool (*relocate)(void* const* tensors, size_t count, Device device, ErrorText* error);
};

// The one exported symbol: `const TorchApi* devguard_torch_api(ErrorText*)`, null on failure.
using TorchEntryPoint = const TorchApi* (*)(ErrorText*);
inline constexpr char kTorchEntryPoint[] = "devguard_torch_api";

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_API_H_
