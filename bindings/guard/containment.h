// Keeps a failure inside devguard away from the program. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_CONTAINMENT_H_
#define DEVGUARD_BINDINGS_GUARD_CONTAINMENT_H_

#include <pybind11/pybind11.h>

#include "absl/functional/function_ref.h"
#include "bindings/cpython/frames.h"
#include "bindings/cpython/python_error.h"
#include "bindings/guard/callbacks.h"
#include "bindings/guard/torch_internals.h"
#include "guard/process/runtime.h"

namespace devguard {

// While it lives, this thread's failures are devguard's own, and neither torch.compile nor
// __torch_function__ sees the Python that runs.
class InsideGuard {
 public:
  static bool Active();

  InsideGuard();
  InsideGuard(const InsideGuard&) = delete;
  InsideGuard& operator=(const InsideGuard&) = delete;
  ~InsideGuard();

 private:
  py::object frame_callback_;
  py::object torch_function_guard_;
};

// While it lives, this thread's failures are left as torch raises them. For the run of a call whose
// refusal is being answered further out.
class Unguarded {
 public:
  Unguarded();
  Unguarded(const Unguarded&) = delete;
  Unguarded& operator=(const Unguarded&) = delete;
  ~Unguarded();
};

// Whether the exception came from outside the running code: Ctrl-C, SystemExit, or whatever a
// signal handler raises, which surfaces in the next Python that runs. Throws an Interruption if one
// arrives meanwhile.
bool IsInterruption(const Error& error);

// Runs `work`, and returns whether it finished. If it fails, `part` is switched off. Only an
// Interruption escapes.
bool Contain(Part part, absl::FunctionRef<void()> work);

// The same, for a hook that has no way to fail. An Interruption is raised again afterwards.
void ContainAll(Part part, absl::FunctionRef<void()> work);

// The same, for an observer. Returns false after an Interruption, whose exception is then set.
bool ContainOrRaise(Part part, absl::FunctionRef<void()> work);

// The same as Contain, for work that looks at the program's objects and source. Those can be
// anything, so a failure costs only this one result. The report mentions it.
bool TryExplaining(absl::FunctionRef<void()> work);

// Wraps the slow path of a hook. If that fails, or the guard is off, `stock` gives the outcome.
PyObject* SlowPath(absl::FunctionRef<PyObject*()> work, absl::FunctionRef<PyObject*()> stock);

// The slow path for a call that has just failed.
PyObject* OnError(absl::FunctionRef<PyObject*(const Error&)> respond);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_CONTAINMENT_H_
