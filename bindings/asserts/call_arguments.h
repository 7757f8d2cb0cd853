// Reads a call's arguments. Needs the GIL, and runs no Python.
#ifndef DEVGUARD_BINDINGS_ASSERTS_CALL_ARGUMENTS_H_
#define DEVGUARD_BINDINGS_ASSERTS_CALL_ARGUMENTS_H_

#include <optional>

#include "bindings/guard/tensors.h"

namespace devguard {

// By position or keyword, with a method's tensor first.
class CallArguments {
 public:
  explicit CallArguments(const Call& call)
      : call_(call), shift_(call.self() != nullptr && IsTensor(call.self()) ? 1 : 0) {}

  PyObject* Get(int index, const char* keyword) const {
    if (index < shift_) return call_.self();
    if (index - shift_ < std::ssize(call_.positional())) return call_.positional()[index - shift_];
    PyObject* found = nullptr;
    call_.ForEachArgument([&](PyObject* argument, Call::Position position) {
      if (position.keyword != nullptr &&
          PyUnicode_CompareWithASCIIString(position.keyword, keyword) == 0)
        found = argument;
    });
    return found;
  }

 private:
  const Call& call_;
  int shift_;
};

inline std::optional<int64_t> WholeNumber(PyObject* object) {
  int overflow = 0;
  if (object == nullptr || !PyLong_CheckExact(object)) return std::nullopt;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_CALL_ARGUMENTS_H_
