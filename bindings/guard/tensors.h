// Python tensors as libtorch's, with no torch header. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_TENSORS_H_
#define DEVGUARD_BINDINGS_GUARD_TENSORS_H_

#include <Python.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/torch_internals.h"
#include "guard/abi/torch_api.h"

namespace devguard {

struct Torch {
  TorchApi api{};
  PyTypeObject* tensor_base = nullptr;
  size_t impl_word = 0;  // Which word after a tensor object's head is its TensorImpl pointer.
  PyTypeObject* tensor = nullptr;
  PyTypeObject* parameter = nullptr;
  PyTypeObject* generator = nullptr;
  PyTypeObject* device = nullptr;

  bool loaded() const { return tensor != nullptr; }
};
inline Torch torch;

// Loads the compiled part, and finds out how tensors are laid out. Throws.
void LoadTorch(const std::string& library);

// These two call into Python, and throw.
int GpuCount();
Device ParseDevice(PyObject* device);  // Anything that torch.device() takes.

inline bool IsTensor(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  // Tensor classes have a metaclass, which rules out numbers and containers at once.
  return type == torch.tensor || type == torch.parameter ||
         (!Py_IS_TYPE(type, &PyType_Type) && PyType_IsSubtype(type, torch.tensor_base) != 0);
}

inline bool IsNumpyArray(PyObject* object) {
  return std::strcmp(Py_TYPE(object)->tp_name, "numpy.ndarray") == 0;
}

inline void* Unwrap(PyObject* tensor) {
  return reinterpret_cast<void**>(tensor + 1)[torch.impl_word];
}

inline Place PlaceOf(PyObject* tensor) { return torch.api.place(Unwrap(tensor)); }
inline Device DeviceOf(PyObject* tensor) { return torch.api.device(Unwrap(tensor)); }

// A key of only numbers and slices, as most are. A subscript with one gives a view.
[[gnu::always_inline]] inline bool IsBasicKey(PyObject* key) {
  const auto is_basic = [](PyObject* item) {
    return PyLong_CheckExact(item) || PySlice_Check(item) || item == Py_None || item == Py_Ellipsis;
  };
  if (!PyTuple_Check(key)) return is_basic(key);
  return std::all_of(&PyTuple_GET_ITEM(key, 0), &PyTuple_GET_ITEM(key, PyTuple_GET_SIZE(key)),
                     is_basic);
}

// Calls visit(tensor) for the object, or for the tensors in a tuple or list and in those inside it.
template <int kDepth = 2, typename Visit>
[[gnu::always_inline]] inline void ForEachTensor(PyObject* object, const Visit& visit) {
  if (IsTensor(object)) return visit(object);
  if constexpr (kDepth > 0) {
    if (!PyTuple_Check(object) && !PyList_Check(object)) return;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      ForEachTensor<kDepth - 1>(PySequence_Fast_GET_ITEM(object, i), visit);
    }
  }
}

// Calls visit(tensor, position) for each tensor that the call was given.
template <typename Visit>
void ForEachOperand(const Call& call, const Visit& visit) {
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    ForEachTensor(argument, [&](PyObject* tensor) { visit(tensor, position); });
  });
}

// Null if there is none. Tensors inside a list do not count.
inline PyObject* FirstTensorArgument(const Call& call) {
  PyObject* first = nullptr;
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    if (first == nullptr && IsTensor(argument)) first = argument;
  });
  return first;
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_TENSORS_H_
