// The numbers in a tensor, a numpy array or a list, where they lie. Needs the GIL, and runs no
// Python.
#ifndef DEVGUARD_BINDINGS_ASSERTS_VALUES_H_
#define DEVGUARD_BINDINGS_ASSERTS_VALUES_H_

#include <vector>

#include "bindings/guard/tensors.h"

namespace devguard {

// Valid while the object lives and no Python runs.
class Values {
 public:
  // Only lists of whole numbers are read, and only up to `max_items` of them.
  Values(PyObject* object, int64_t max_items);
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;
  ~Values();

  // False for anything else, and for an empty one.
  bool can_be_read() const { return readable_.elements.count > 0; }
  const Readable& readable() const { return readable_; }
  const Elements& elements() const { return readable_.elements; }
  Device device() const { return tensor_ != nullptr ? DeviceOf(tensor_) : Device{}; }
  TensorFacts Describe() const;

 private:
  void ReadArray(PyObject* array);
  void ReadList(PyObject* list, int64_t max_items);
  bool Flatten(PyObject* item, int dim);

  Readable readable_;
  PyObject* tensor_ = nullptr;
  Py_buffer buffer_{};
  std::vector<Whole> items_;
};

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_VALUES_H_
