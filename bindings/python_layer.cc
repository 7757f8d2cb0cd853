#include "bindings/python_layer.h"

#include "absl/strings/str_cat.h"
#include "bindings/scopes.h"

namespace devguard {
namespace {

thread_local int inside = 0;

py::object TorchC() { return py::module_::import("torch._C"); }

py::object SetFrameCallback(py::handle callback) {
  return TorchC().attr("_dynamo").attr("eval_frame").attr("set_eval_frame")(callback);
}

}  // namespace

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

void Error::AddNote(const std::string& note) const { value_.attr("add_note")(note); }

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

[[gnu::hot]] bool Contain(Part part, absl::FunctionRef<void()> work) {
  Runtime& runtime = Runtime::Get();
  if (!runtime.Works(part)) return false;
  try {
    work();
    return true;
  } catch (const Interruption&) {
    throw;
  } catch (py::error_already_set& failure) {
    // A signal handler's exception surfaces in whatever Python runs next.
    if (!failure.matches(PyExc_Exception) || failure.matches(PyExc_TimeoutError)) {
      failure.restore();
      throw Interruption(Error::Take());
    }
    // Running out of stack or memory is no lasting fault of devguard's.
    if (!failure.matches(PyExc_RecursionError) && !failure.matches(PyExc_MemoryError)) {
      runtime.Fail(part, absl::StrCat("internal error: ", failure.what()));
    }
  } catch (const std::exception& failure) {
    runtime.Fail(part, absl::StrCat("internal error: ", failure.what()));
  }
  return false;
}

void ContainAll(Part part, absl::FunctionRef<void()> work) {
  try {
    Contain(part, work);
  } catch (const Interruption& interruption) {
    if (interruption.error.Is(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
  }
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
