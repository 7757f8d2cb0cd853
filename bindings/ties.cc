#include "bindings/ties.h"

#include "bindings/operator_names.h"
#include "bindings/python_layer.h"
#include "bindings/success_path.h"
#include "bindings/tensors.h"

namespace devguard {

Obstacle TieObstacle(PyObject* original) {
  const bool unseen = !torch.api.can_tie(Unwrap(original)) ||
                      PythonFunction("checkpoints", "is_one_of_several_ranks")().cast<bool>();
  return unseen ? Obstacle::kUnseenWrites : Obstacle::kNone;
}

void TieTensors(PyObject* original, PyObject* copy) {
  ErrorText error{};
  if (!torch.api.tie(Unwrap(original), Unwrap(copy), &error)) throw std::runtime_error(error.text);
  alerts |= kTies;
}

bool UpdateTies(const Call* finished) {
  absl::InlinedVector<void*, 4> written;
  if (finished != nullptr) {
    ForEachOperand(*finished, [&](PyObject* tensor, Call::Position position) {
      if (IsWritten(*finished, position)) written.push_back(PlaceOf(tensor).storage);
    });
  }
  bool any_left = true;
  ErrorText error{};
  if (!torch.api.update_ties(written.data(), written.size(), &any_left, &error)) {
    PyErr_Format(PyExc_RuntimeError,
                 "devguard: a write could not reach the other side of a migrated alias: %s",
                 error.text);
    return false;
  }
  alerts = any_left ? alerts | kTies : alerts & ~kTies;
  return true;
}

}  // namespace devguard
