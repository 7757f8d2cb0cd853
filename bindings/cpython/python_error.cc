#include "bindings/cpython/python_error.h"

#include <unistd.h>

#include <memory>

#include "guard/base/threads.h"

namespace devguard {

Error Error::Take() {
  PyObject* type = nullptr;
  Error error;
  PyErr_Fetch(&type, &error.value_.ptr(), &error.traceback_.ptr());
  PyErr_NormalizeException(&type, &error.value_.ptr(), &error.traceback_.ptr());
  Py_XDECREF(type);
  return error;
}

std::optional<Error> Error::Cause() const {
  Error cause;
  cause.value_ = py::reinterpret_steal<py::object>(PyException_GetCause(value_.ptr()));
  if (!cause.value_) return std::nullopt;
  cause.traceback_ =
      py::reinterpret_steal<py::object>(PyException_GetTraceback(cause.value_.ptr()));
  return cause;
}

std::string Error::Text() const { return Utf8(py::str(value_)); }

std::string Utf8(py::handle text) { return py::bytes(text.attr("encode")("utf-8", "replace")); }

void Error::ClearFrames() const {
  if (traceback_) py::module_::import("traceback").attr("clear_frames")(traceback_);
}

void Error::AddNote(const std::string& note) const {
  value_.attr("add_note")(devguard::Text(note));
}

PyObject* Error::Restore() const {
  PyErr_Restore(Py_NewRef(type()), Py_NewRef(value_.ptr()), Py_XNewRef(traceback_.ptr()));
  return nullptr;
}

void RaiseLater(const Error& error) {
  // Pending calls run on the main thread only, as signal handlers do.
  if (!IsMainThread()) {
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), error.type());
    return;
  }
  const auto raise = [](void* kept) {
    const std::unique_ptr<Error> pending(static_cast<Error*>(kept));
    pending->Restore();
    return -1;
  };
  Py_AddPendingCall(raise, new Error(error));
}

py::object Text(absl::string_view bytes) {
  return Checked(
      PyUnicode_DecodeFSDefaultAndSize(bytes.data(), static_cast<Py_ssize_t>(bytes.size())));
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  py::set_error(PyExc_ValueError, Text(status.message()));
  throw py::error_already_set();
}

py::object Checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace devguard
