#include "bindings/guard/containment.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "bindings/guard/scopes.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

thread_local int inside = 0;

}  // namespace

bool InsideGuard::Active() { return inside > 0; }

InsideGuard::InsideGuard() {
  if (torch_is_imported) {
    frame_callback_ = SetDynamoCallback(py::none());
    torch_function_guard_ = DisableTorchFunction();
    torch_function_guard_.attr("__enter__")();
  }
  ++inside;
}

InsideGuard::~InsideGuard() {
  --inside;
  if (!torch_function_guard_) return;
  const py::error_scope pending;
  try {
    torch_function_guard_.attr("__exit__")(py::none(), py::none(), py::none());
    SetDynamoCallback(frame_callback_);
  } catch (const std::exception& failure) {
    Runtime::Get().Fail(Part::kGuard, failure.what());
  }
}

Unguarded::Unguarded() { ++inside; }
Unguarded::~Unguarded() { --inside; }

bool IsInterruption(const Error& error) {
  if (!error.Is(PyExc_Exception) || error.Is(PyExc_TimeoutError)) return true;
  if (!error.passed_through_python() || error.Is(PyExc_RecursionError)) return false;
  try {
    const InsideGuard inside;
    return python.is_interruption(error.value(), error.traceback());
  } catch (py::error_already_set& failure) {
    if (failure.matches(PyExc_RecursionError) || failure.matches(PyExc_MemoryError)) return true;
    // The test itself cannot fail, so a signal has arrived while it ran.
    failure.restore();
    throw Interruption(Error::Take());
  }
}

namespace {

// Without the error's text, which may quote the program's data.
std::string TypeAndPlaceOf(const Error& error) {
  std::string text = reinterpret_cast<PyTypeObject*>(error.type())->tp_name;
  if (!error.passed_through_python()) return text;
  py::handle innermost = error.traceback();
  while (!innermost.attr("tb_next").is_none()) innermost = innermost.attr("tb_next");
  const py::object file = innermost.attr("tb_frame").attr("f_code").attr("co_filename");
  return absl::StrCat(text, " at ",
                      FileAndLine(Utf8(file), innermost.attr("tb_lineno").cast<int>()));
}

// Returns why `work` has failed, which may be empty, or nothing if it has finished.
[[gnu::hot]] std::optional<std::string> RunCatching(absl::FunctionRef<void()> work) {
  try {
    work();
    return std::nullopt;
  } catch (const Interruption&) {
    throw;
  } catch (py::error_already_set& failure) {
    failure.restore();
    const Error error = Error::Take();
    if (IsInterruption(error)) throw Interruption(error);
    // Python wraps an exception that arrives while a class is being made, as in a first import.
    if (const auto cause = error.Cause(); cause && IsInterruption(*cause))
      throw Interruption(*cause);
    // Running out of stack or memory is no lasting fault of devguard's.
    if (error.Is(PyExc_RecursionError) || error.Is(PyExc_MemoryError)) return "";
    return absl::StrCat("internal error: ", TypeAndPlaceOf(error));
  } catch (const std::exception& failure) {
    return absl::StrCat("internal error: ", failure.what());
  }
}

}  // namespace

[[gnu::hot]] bool Contain(Part part, absl::FunctionRef<void()> work) {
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

[[gnu::hot]] bool ContainOrRaise(Part part, absl::FunctionRef<void()> work) {
  try {
    Contain(part, work);
    return true;
  } catch (const Interruption& interruption) {
    interruption.error.Restore();
    return false;
  }
}

PyObject* SlowPath(absl::FunctionRef<PyObject*()> work, absl::FunctionRef<PyObject*()> stock) {
  PyObject* result = nullptr;
  try {
    bool on = !InsideGuard::Active();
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

}  // namespace devguard
