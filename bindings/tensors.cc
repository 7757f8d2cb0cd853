#include "bindings/tensors.h"

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <stdexcept>

namespace devguard {
namespace {

namespace py = pybind11;

PyTypeObject* KeepType(py::object type) { return reinterpret_cast<PyTypeObject*>(type.release().ptr()); }

}  // namespace

void LoadTorch(const std::string& library) {
  const py::module_ module = py::module_::import("torch");
  const py::object probe = module.attr("empty")(0, py::arg("device") = "cpu");
  if (PyLong_AsVoidPtr(probe.attr("_cdata").ptr()) != Unwrap(probe.ptr())) {
    throw std::runtime_error("this torch lays its Python tensors out in a way that devguard does not know");
  }
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle == nullptr ? nullptr : dlsym(handle, kTorchEntryPoint);
  if (entry == nullptr) throw std::runtime_error(dlerror());
  ErrorText error{};
  const TorchApi* api = reinterpret_cast<TorchEntryPoint>(entry)(&error);
  if (api == nullptr) throw std::runtime_error(error.text);
  torch = {*api, KeepType(module.attr("_C").attr("TensorBase")), KeepType(module.attr("Tensor")),
           KeepType(module.attr("nn").attr("Parameter"))};
}

}  // namespace devguard
