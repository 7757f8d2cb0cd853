#include "bindings/asserts/values.h"

#include <cstring>

namespace devguard {

[[gnu::hot]] Values::Values(PyObject* object, int64_t max_items) {
  if (IsTensor(object)) {
    tensor_ = object;
    if (!torch.api.make_readable(Unwrap(object), &readable_)) readable_.elements.count = 0;
  } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    ReadList(object, max_items);
  } else if (IsNumpyArray(object)) {
    ReadArray(object);
  }
}

[[gnu::hot]] Values::~Values() {
  if (buffer_.obj != nullptr) PyBuffer_Release(&buffer_);
}

[[gnu::hot]] TensorFacts Values::Describe() const {
  if (tensor_ != nullptr) return torch.api.describe(Unwrap(tensor_));
  TensorFacts facts;
  facts.dtype_name = elements().type == ElementType::kInt64 ? "int64" : "int";
  facts.dims = elements().dims;
  std::copy_n(elements().sizes, facts.dims, facts.sizes);
  return facts;
}

void Values::ReadArray(PyObject* array) {
  if (PyObject_GetBuffer(array, &buffer_, PyBUF_RECORDS_RO) != 0) return PyErr_Clear();
  constexpr absl::string_view kFormats = "lihbBdfe";  // In the order of ElementType.
  const size_t type = kFormats.find(buffer_.format[0] == 'q' ? 'l' : buffer_.format[0]);
  if (type == absl::string_view::npos || buffer_.ndim > Elements::kMaxDims) return;
  Elements& elements = readable_.elements;
  elements = {buffer_.buf, buffer_.len / buffer_.itemsize, static_cast<ElementType>(type),
              PyBuffer_IsContiguous(&buffer_, 'C') != 0, buffer_.ndim};
  for (int i = 0; i < elements.dims; ++i) {
    elements.sizes[i] = buffer_.shape[i];
    elements.strides[i] = buffer_.strides[i] / buffer_.itemsize;
    if (buffer_.strides[i] % buffer_.itemsize != 0) elements.count = 0;
  }
}

void Values::ReadList(PyObject* list, int64_t max_items) {
  Elements& elements = readable_.elements;
  Whole count = 1;
  for (PyObject* item = list; PyList_CheckExact(item) || PyTuple_CheckExact(item);
       item = PySequence_Fast_GET_ITEM(item, 0)) {
    count *= PySequence_Fast_GET_SIZE(item);
    if (count == 0 || count > max_items || elements.dims == Elements::kMaxDims) return;
    elements.sizes[elements.dims++] = PySequence_Fast_GET_SIZE(item);
  }
  if (!Flatten(list, 0)) return;
  elements.data = items_.data();
  elements.count = count;
}

bool Values::Flatten(PyObject* item, int dim) {
  if (dim == elements().dims) {
    int overflow = 0;
    if (!PyLong_CheckExact(item)) return false;
    items_.push_back(PyLong_AsLongLongAndOverflow(item, &overflow));
    return overflow == 0;
  }
  if (!(PyList_CheckExact(item) || PyTuple_CheckExact(item)) ||
      PySequence_Fast_GET_SIZE(item) != elements().sizes[dim])
    return false;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(item); ++i) {
    if (!Flatten(PySequence_Fast_GET_ITEM(item, i), dim + 1)) return false;
  }
  return true;
}

}  // namespace devguard
