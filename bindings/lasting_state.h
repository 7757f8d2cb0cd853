// Parameters, buffers and optimizer state move once, instead of being copied for each call.
// Needs the GIL.
#ifndef DEVGUARD_BINDINGS_LASTING_STATE_H_
#define DEVGUARD_BINDINGS_LASTING_STATE_H_

#include <vector>

#include "bindings/python_layer.h"
#include "guard/core/policy.h"
#include "guard/core/tensor_facts.h"

namespace devguard {

class LastingState {
 public:
  // Finds the state that belongs with these CPU tensors.
  LastingState(const Stack& stack, const std::vector<PyObject*>& strays);

  Obstacle obstacle() const { return obstacle_; }

  struct Moved {
    size_t tensors = 0;
    int64_t bytes = 0;
  };

  // Moves what can move without leaving an alias or a graph behind. The rest is copied for each
  // call, and so is all of it if memory runs out.
  Moved MoveTo(Device device, SpotId spot);

 private:
  py::object survey_;
  Obstacle obstacle_ = Obstacle::kNone;
};

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_LASTING_STATE_H_
