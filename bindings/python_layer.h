// Calls from hooks into the Python half of devguard. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_PYTHON_LAYER_H_
#define DEVGUARD_BINDINGS_PYTHON_LAYER_H_

#include <pybind11/pybind11.h>

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "bindings/frames.h"
#include "guard/core/runtime.h"

namespace devguard {

namespace py = pybind11;

// An exception that was taken off the thread, so that Python can run in the meantime.
class Error {
 public:
  static Error Take();

  PyObject* type() const { return reinterpret_cast<PyObject*>(Py_TYPE(value_.ptr())); }
  bool Is(PyObject* type) const { return PyErr_GivenExceptionMatches(value_.ptr(), type) != 0; }
  // Python code ran inside the call, so it was no single operator, and hooks in there have seen it.
  bool passed_through_python() const { return static_cast<bool>(traceback_); }
  py::handle value() const { return value_; }
  py::handle traceback() const { return traceback_; }
  bool has_notes() const { return py::hasattr(value_, "__notes__"); }
  std::string Text() const;
  void AddNote(const std::string& note) const;
  // Raises it again, and returns null for the hook to pass on.
  PyObject* Restore() const;

 private:
  py::object value_;
  py::object traceback_;
};

// Adapters for other libraries run without it.
inline bool torch_is_imported = false;

// torch, torch._C and torch.cuda as they were hooked. A test may put a stub in sys.modules later.
py::handle TorchModule();
py::handle TorchC();
py::object TorchCuda();

// While it lives, this thread's failures are devguard's own, and neither torch.compile nor
// __torch_function__ sees the Python that runs.
class Inside {
 public:
  static bool Active();

  Inside();
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside();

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

// `module` is a module of the _devguard package.
py::object PythonFunction(const char* module, const char* name);

// The frames as the Python layer takes them: a list of _devguard.objects.Frame.
py::object ToPython(const Frame& frame);
py::list ToPython(const Stack& stack);

// Whether the exception came from outside the running code: Ctrl-C, SystemExit, or whatever a
// signal handler raises, which surfaces in the next Python that runs.
bool IsInterruption(const Error& error);

// An exception that is the program's own business: one of those, a strict finding, or a warning
// turned into an error.
struct Interruption : std::exception {
  explicit Interruption(Error taken) : error(std::move(taken)) {}
  Error error;
};

// Runs `work`, and returns whether it finished. If it fails, `part` is switched off. Only an
// Interruption escapes.
bool Contain(Part part, absl::FunctionRef<void()> work);

// The same, for a hook that has no way to fail. An Interruption is raised again afterwards.
void ContainAll(Part part, absl::FunctionRef<void()> work);

// Raises it in the next Python that this thread runs.
void RaiseLater(const Error& error);

// The same as Contain, for work that looks at the program's objects and source. Those can be
// anything, so a failure costs only this one result. The report mentions it.
bool TryExplaining(absl::FunctionRef<void()> work);

// Wraps the slow path of a hook. If that fails, or the guard is off, `stock` gives the outcome.
PyObject* SlowPath(absl::FunctionRef<PyObject*()> work, absl::FunctionRef<PyObject*()> stock);

// The slow path for a call that has just failed.
PyObject* OnError(absl::FunctionRef<PyObject*(const Error&)> respond);

// Takes over a new reference, and throws if it is null.
py::object Checked(PyObject* result);

// Python's text may hold bytes that are not UTF-8, as paths do.
py::object Text(absl::string_view bytes);

// These raise ValueError.
void Check(const absl::Status& status);
template <typename T>
T Value(absl::StatusOr<T> maybe) {
  Check(maybe.status());
  return *std::move(maybe);
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_PYTHON_LAYER_H_
