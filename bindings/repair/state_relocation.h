// Parameters, buffers and optimizer state move once, instead of being copied for each call.
// Needs the GIL.
#ifndef DEVGUARD_BINDINGS_REPAIR_STATE_RELOCATION_H_
#define DEVGUARD_BINDINGS_REPAIR_STATE_RELOCATION_H_

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "bindings/repair/shared_state.h"
#include "guard/abi/tensor_facts.h"
#include "guard/policy/policy.h"

namespace devguard {

class StateRelocation {
 public:
  // Finds the state that belongs with `strays`, which are CPU tensors that `call` was given.
  // `targets` are those that it writes to.
  StateRelocation(const Call& call, const Stack& stack, const std::vector<PyObject*>& strays,
                  const std::vector<PyObject*>& targets);
  StateRelocation(const StateRelocation&) = delete;
  StateRelocation& operator=(const StateRelocation&) = delete;
  ~StateRelocation();

  Obstacle obstacle() const { return obstacle_; }

  struct Moved {
    size_t tensors = 0;
    int64_t bytes = 0;
  };

  // Moves what Module.to() would, where that leaves no alias or graph behind. The rest is copied
  // for each call, and so is all of it if memory runs out.
  Moved MoveTo(Device device);

  // For a repair that has worked. See stand_ins.h and guarded_writes.h.
  void MarkWhatStays() const;

  // For a repair that has failed. Returns false if something that moved is already in use.
  bool MoveBack();

 private:
  void FindSharing(const std::vector<PyObject*>& strays, const std::vector<PyObject*>& targets);
  void Separate();
  bool IsHeldElsewhere(PyObject* tensor) const;
  bool MustStay(py::handle tensor, size_t sharers) const;

  const Call& call_;
  const Stack& stack_;
  absl::flat_hash_set<PyObject*> temporaries_;  // Found before the survey held them too.
  py::object survey_;
  Obstacle obstacle_ = Obstacle::kNone;
  absl::flat_hash_map<PyObject*, SharedState> shared_;  // The survey keeps the keys alive.
  void* separation_ = nullptr;
  void* relocation_ = nullptr;
};

inline bool derived_attributes_exist = false;  // See derived.py.

// Whether a repeat of a repaired call has an operand that may be stale, one that may be state and
// is new, or a parameter that may be able to move by now. The last is asked less and less often.
bool NeedsSurvey(const Call& call);
void NoteCopiedParameters(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_REPAIR_STATE_RELOCATION_H_
