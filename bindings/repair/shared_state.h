// Module.to() gives each parameter and buffer new memory, which parts it from whatever shared the
// old. This tells what would have been parted, and what shares it in the fixed program too, as a
// state_dict does. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_SHARED_STATE_H_
#define DEVGUARD_BINDINGS_REPAIR_SHARED_STATE_H_

#include "bindings/cpython/trampolines.h"
#include "guard/policy/policy.h"

namespace devguard {

// A parameter or buffer on the CPU, with what its module shows.
struct StateTensor {
  PyObject* tensor;
  size_t other_users;  // Of its memory.
  bool is_in_module;
  bool is_held_elsewhere;    // Other code holds the tensor object itself.
  bool is_registered_twice;  // Another parameter or buffer has the same memory.
  bool has_alias_in_call;
};

struct SharedState {
  Obstacle obstacle = Obstacle::kNone;  // Against writing to it as it is.
  bool for_good = false;                // See Aliasing.
  bool can_separate = false;            // Memory of its own would do what Module.to() does.
};

// Whether the program keeps a snapshot of it that is no copy.
SharedState FindHostCopy(const StateTensor& state);

// Whether it shares memory with what it was made from, or with other state. Throws.
SharedState FindSource(const StateTensor& state);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_SHARED_STATE_H_
