// Shows `devguard fix` the values that reach backward() and the host. It is off in any other run.
#include "absl/algorithm/container.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/tensors.h"
#include "guard/base/uncounted.h"

namespace devguard {

extern const Observer kValueLog;

namespace {

PyObject* on_losses = nullptr;
PyObject* on_host_read = nullptr;

bool TellLog(PyObject* listener, PyObject* value) {
  if (listener == nullptr || InsideGuard::Active()) return true;
  const InsideGuard inside;
  const Uncounted uncounted;
  PyObject* result = PyObject_CallOneArg(listener, value);
  Py_XDECREF(result);
  return result != nullptr;
}

bool LogLosses(const Call& call) {
  return on_losses == nullptr || call.positional().empty() ||
         TellLog(on_losses, call.positional().front());
}

bool LogHostRead(const Call& call, PyObject* result) {
  constexpr absl::string_view kReaders[] = {"item",      "tolist",  "numpy",
                                            "__float__", "__int__", "__bool__"};
  return !absl::c_linear_search(kReaders, call.hook().name) || TellLog(on_host_read, result);
}

void InstallValueLog() {
  if (on_host_read == nullptr) return;
  HookValueReaders();
  SetInterest(kValueLog, Interest::kEveryCall);
}

void BindValueLog(py::module_& module) {
  // Must come before the hooks are installed.
  module.def("log_values", [](py::handle losses, py::handle host_read) {
    on_losses = losses.inc_ref().ptr();
    on_host_read = host_read.inc_ref().ptr();
  });
}

}  // namespace

constexpr Observer kValueLog = {.bind = BindValueLog,
                                .install = InstallValueLog,
                                .before_backward = LogLosses,
                                .after_call = LogHostRead};

}  // namespace devguard
