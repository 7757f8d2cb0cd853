// What the simulator's Python half needs from the native module.
#include <utility>

#include "bindings/guard/torch_internals.h"
#include "bindings/guard/transfer_feed.h"
#include "bindings/module/parts.h"
#include "guard/process/runtime.h"

namespace devguard {
namespace {

newfunc original_new = nullptr;
PyObject* new_in_python = nullptr;

PyObject* NewThroughPython(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return PyObject_CallFunctionObjArgs(new_in_python, type, arguments,
                                      keywords != nullptr ? keywords : Py_None, nullptr);
}

// Python cannot set __new__ on a C type, and a subclass in its place would fail type checks.
// `replacement` takes the class, the arguments and the keywords. Returns the original, which takes
// the class and the device. It serves one type.
py::cpp_function ReplaceGeneratorNew(const py::type& type, py::function replacement) {
  new_in_python = replacement.release().ptr();
  auto* generator = reinterpret_cast<PyTypeObject*>(type.ptr());
  if (original_new == nullptr) original_new = std::exchange(generator->tp_new, NewThroughPython);
  return py::cpp_function([](const py::type& subclass, const py::object& device) {
    return Checked(original_new(reinterpret_cast<PyTypeObject*>(subclass.ptr()),
                                py::make_tuple(device).ptr(), nullptr));
  });
}

}  // namespace

void BindSimulator(py::module_& module) {
  module.def("simulator_sink", [] {
    Runtime::Get().MarkSimulated();
    return reinterpret_cast<uintptr_t>(&SinkForSimulator());
  });
  module.def("replace_generator_new", ReplaceGeneratorNew);
  // The simulator has Python in place of these C functions of torch's. It runs that through here,
  // with the object that it works on, so that the same hooks see it.
  py::module_ calls = module.def_submodule("simulated");
  for (const char* name :
       {"capture_begin", "capture_end", "replay", "reset", "resize_", "empty_cache"})
    calls.def(name, [](py::handle /*self*/, const py::object& work) { return work(); });
  simulated_calls = calls.release();
}

}  // namespace devguard
