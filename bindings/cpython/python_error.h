// Python's exceptions, as C++ takes, keeps and raises them. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_CPYTHON_PYTHON_ERROR_H_
#define DEVGUARD_BINDINGS_CPYTHON_PYTHON_ERROR_H_

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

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
  std::optional<Error> Cause() const;  // What it was raised `from`.
  std::string Text() const;
  void ClearFrames() const;  // Drops the variables of the finished frames in its traceback.
  void AddNote(const std::string& note) const;
  // Raises it again, and returns null for the hook to pass on.
  PyObject* Restore() const;

 private:
  py::object value_;
  py::object traceback_;
};

// An exception that has to reach the program: Ctrl-C, a signal handler's, a strict finding, or a
// warning that was turned into an error.
struct Interruption : std::exception {
  explicit Interruption(Error taken) : error(std::move(taken)) {}
  Error error;
};

// Raises it in the next Python that this thread runs.
void RaiseLater(const Error& error);

// Takes over a new reference, and throws if it is null.
py::object Checked(PyObject* result);

// Python's text may hold bytes that are not UTF-8, as paths do.
py::object Text(absl::string_view bytes);
// The other way, for showing it. What UTF-8 cannot hold becomes a question mark.
std::string Utf8(py::handle text);

// These raise ValueError.
void Check(const absl::Status& status);
template <typename T>
T Value(absl::StatusOr<T> maybe) {
  Check(maybe.status());
  return *std::move(maybe);
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_CPYTHON_PYTHON_ERROR_H_
