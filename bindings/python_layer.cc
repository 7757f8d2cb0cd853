#include "bindings/python_layer.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "bindings/scopes.h"

namespace devguard {
namespace {

thread_local int inside = 0;

py::object SetFrameCallback(py::handle callback) {
  return TorchC().attr("_dynamo").attr("eval_frame").attr("set_eval_frame")(callback);
}

}  // namespace

py::handle TorchModule() {
  static PyObject* module = nullptr;
  if (module == nullptr) module = py::module_::import("torch").release().ptr();
  return module;
}

py::handle TorchC() {
  static PyObject* const module = py::object(TorchModule().attr("_C")).release().ptr();
  return module;
}

py::object TorchCuda() { return TorchModule().attr("cuda"); }

Error Error::Take() {
  PyObject* type = nullptr;
  Error error;
  PyErr_Fetch(&type, &error.value_.ptr(), &error.traceback_.ptr());
  PyErr_NormalizeException(&type, &error.value_.ptr(), &error.traceback_.ptr());
  Py_XDECREF(type);
  return error;
}

std::string Error::Text() const {
  return py::bytes(py::str(value_).attr("encode")("utf-8", "replace"));
}

void Error::AddNote(const std::string& note) const {
  value_.attr("add_note")(devguard::Text(note));
}

PyObject* Error::Restore() const {
  PyErr_Restore(Py_NewRef(type()), Py_NewRef(value_.ptr()), Py_XNewRef(traceback_.ptr()));
  return nullptr;
}

bool Inside::Active() { return inside > 0; }

Inside::Inside() {
  if (torch_is_imported) {
    frame_callback_ = SetFrameCallback(py::none());
    torch_function_guard_ = TorchC().attr("DisableTorchFunction")();
    torch_function_guard_.attr("__enter__")();
  }
  ++inside;
}

Inside::~Inside() {
  --inside;
  if (!torch_function_guard_) return;
  const py::error_scope pending;
  try {
    torch_function_guard_.attr("__exit__")(py::none(), py::none(), py::none());
    SetFrameCallback(frame_callback_);
  } catch (const std::exception& failure) {
    Runtime::Get().Fail(Part::kGuard, failure.what());
  }
}

Unguarded::Unguarded() { ++inside; }
Unguarded::~Unguarded() { --inside; }

py::object PythonFunction(const char* module, const char* name) {
  return py::module_::import(absl::StrCat("_devguard.", module).c_str()).attr(name);
}

py::object ToPython(const Frame& frame) {
  const py::object locals = Checked(frame.NewLocals());
  return PythonFunction("objects", "Frame")(py::handle(frame.code()), frame.offset(),
                                            py::handle(frame.globals()), locals,
                                            frame.kind() == CodeKind::kUser);
}

py::list ToPython(const Stack& stack) {
  py::list frames;
  for (const Frame& frame : stack.frames) frames.append(ToPython(frame));
  return frames;
}

bool IsInterruption(const Error& error) {
  if (!error.Is(PyExc_Exception) || error.Is(PyExc_TimeoutError)) return true;
  if (!error.passed_through_python() || error.Is(PyExc_RecursionError)) return false;
  try {
    const Inside inside;
    return PythonFunction("errors", "is_interruption")(error.value(), error.traceback())
        .cast<bool>();
  } catch (const py::error_already_set&) {
    return true;  // Most likely a second signal, and it is safer to let the first through.
  }
}

namespace {

// Returns why `work` has failed, which may be empty, or nothing if it has finished.
std::optional<std::string> RunCatching(absl::FunctionRef<void()> work) {
  try {
    work();
    return std::nullopt;
  } catch (const Interruption&) {
    throw;
  } catch (py::error_already_set& failure) {
    failure.restore();
    const Error error = Error::Take();
    if (IsInterruption(error)) throw Interruption(error);
    // Running out of stack or memory is no lasting fault of devguard's.
    if (error.Is(PyExc_RecursionError) || error.Is(PyExc_MemoryError)) return "";
    return absl::StrCat("internal error: ", failure.what());
  } catch (const std::exception& failure) {
    return absl::StrCat("internal error: ", failure.what());
  }
}

}  // namespace

bool Contain(Part part, absl::FunctionRef<void()> work) {
  Runtime& runtime = Runtime::Get();
  if (!runtime.Works(part)) return false;
  const std::optional<std::string> failure = RunCatching(work);
  if (failure && !failure->empty()) runtime.Fail(part, *failure);
  return !failure;
}

bool TryExplaining(absl::FunctionRef<void()> work) {
  const std::optional<std::string> failure = RunCatching(work);
  if (failure && !failure->empty())
    Runtime::Get().NoteGap(Part::kHints, failure->substr(0, failure->find('\n')));
  return !failure;
}

void ContainAll(Part part, absl::FunctionRef<void()> work) {
  try {
    Contain(part, work);
  } catch (const Interruption& interruption) {
    RaiseLater(interruption.error);
  }
}

void RaiseLater(const Error& error) {
  // Pending calls run on the main thread only, as signal handlers do.
  if (gettid() != getpid()) {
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

PyObject* SlowPath(absl::FunctionRef<PyObject*()> work, absl::FunctionRef<PyObject*()> stock) {
  PyObject* result = nullptr;
  try {
    bool on = !Inside::Active();
    const auto attempt = [&] {
      on = CurrentScope().mode() != Mode::kOff;
      if (on) result = work();
    };
    if (on && Contain(Part::kGuard, attempt) && on) return result;
  } catch (const Interruption& interruption) {
    return interruption.error.Restore();
  }
  return stock();
}

PyObject* OnError(absl::FunctionRef<PyObject*(const Error&)> respond) {
  const Error error = Error::Take();
  return SlowPath([&] { return respond(error); }, [&] { return error.Restore(); });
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
