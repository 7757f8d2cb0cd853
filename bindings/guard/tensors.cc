#include "bindings/guard/tensors.h"

#include <dlfcn.h>

#include <stdexcept>

namespace devguard {
namespace {

PyTypeObject* KeepType(py::object type) {
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

// The pointer comes first, or after a flag that says whether it is borrowed.
size_t FindImplWord(py::handle tensor) {
  for (const size_t word : {0, 1}) {
    if (reinterpret_cast<void**>(tensor.ptr() + 1)[word] == TensorImplOf(tensor)) return word;
  }
  throw std::runtime_error(
      "this torch lays its Python tensors out in a way that devguard does not know");
}

}  // namespace

void LoadTorch(const std::string& library) {
  const py::handle module = TorchModule();
  const size_t impl_word = FindImplWord(module.attr("empty")(0, py::arg("device") = "cpu"));
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle == nullptr ? nullptr : dlsym(handle, "devguard_torch_api");
  if (entry == nullptr) throw std::runtime_error(dlerror());
  ErrorText error{};
  const TorchApi* api = reinterpret_cast<decltype(&devguard_torch_api)>(entry)(&error);
  if (api == nullptr) throw std::runtime_error(error.text);
  torch = {*api,
           KeepType(TensorBaseType()),
           impl_word,
           KeepType(module.attr("Tensor")),
           KeepType(module.attr("nn").attr("Parameter")),
           KeepType(module.attr("Generator")),
           KeepType(module.attr("device"))};
}

int GpuCount() { return TorchCuda().attr("device_count")().cast<int>(); }

Device ParseDevice(PyObject* device) {
  const py::object parsed =
      py::handle(reinterpret_cast<PyObject*>(torch.device))(py::handle(device));
  const auto type = parsed.attr("type").cast<std::string>();
  const py::object index = parsed.attr("index");
  if (type == "cpu") return {};
  return {type == "cuda" ? Device::kCuda : Device::kOther,
          index.is_none() ? int8_t{-1} : index.cast<int8_t>()};
}

}  // namespace devguard
