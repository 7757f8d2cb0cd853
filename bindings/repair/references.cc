#include "bindings/repair/references.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "bindings/cpython/frames.h"
#include "bindings/guard/tensors.h"

namespace devguard {
namespace {

// Newer releases of torch hold a tensor's object while libtorch refers to the tensor.
Py_ssize_t held_by_libtorch = 0;

// Those in the argument tuple or dict, and on the caller's value stack.
Py_ssize_t ReferencesOfCall(const Call& call, PyObject* tensor, bool may_have_views) {
  const Hook::Convention convention = call.hook().convention;
  const bool is_packed = convention == Hook::kTuple || convention == Hook::kTupleAndDict;
  int passed = 0;
  int packed = 0;
  bool passes_view = false;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (argument == tensor) {
      ++passed;
      packed += is_packed && position.index != Call::Position::kSelf ? 1 : 0;
    } else if (may_have_views && IsTensor(argument)) {
      passes_view |= PlaceOf(argument).storage == PlaceOf(tensor).storage;
    }
  });
  // `table[i] += x` keeps the table on the stack, to assign to it afterwards.
  if (passed == 0 && passes_view) passed = 1;
  const Frame caller = Frame::Innermost();
  return packed + (caller.address() == nullptr ? 0 : std::min(passed, caller.CountOnStack(tensor)));
}

}  // namespace

void CalibrateReferences() {
  const py::object tensor = TorchModule().attr("empty")(1, py::arg("device") = "cpu");
  const Py_ssize_t alone = Py_REFCNT(tensor.ptr());
  const py::object view = tensor.attr("view")(1);
  held_by_libtorch = Py_REFCNT(tensor.ptr()) - alone;
}

Py_ssize_t LastingReferences(const Call& call, PyObject* tensor) {
  const bool is_referenced = torch.api.sharing(Unwrap(tensor)).is_referenced;
  return Py_REFCNT(tensor) - (is_referenced ? held_by_libtorch : 0) -
         ReferencesOfCall(call, tensor, is_referenced);
}

absl::flat_hash_set<PyObject*> TemporariesOf(const Call& call) {
  absl::flat_hash_set<PyObject*> temporaries;
  ForEachOperand(call, [&](PyObject* operand, Call::Position /*position*/) {
    if (DeviceOf(operand).is_cpu() && LastingReferences(call, operand) <= 0)
      temporaries.insert(operand);
  });
  return temporaries;
}

size_t OtherUsers(PyObject* tensor, const absl::flat_hash_set<PyObject*>& temporaries) {
  const size_t discounted =
      1 + absl::c_count_if(temporaries, [&](PyObject* other) {
        return other != tensor && PlaceOf(other).storage == PlaceOf(tensor).storage;
      });
  const size_t users = torch.api.sharing(Unwrap(tensor)).users;
  return users - std::min(users, discounted);
}

}  // namespace devguard
