#include "bindings/repair/ties.h"

#include "bindings/guard/containment.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/tensors.h"

namespace devguard {

Obstacle TieObstacle(PyObject* original, PyObject* replaced) {
  // Writes to two copies in one backward pass could not both be passed on.
  if (torch.api.is_tied(Unwrap(original), IsTensor(replaced) ? PlaceOf(replaced).storage : nullptr))
    return Obstacle::kSharesMemory;
  const bool unseen = !torch.api.can_tie(Unwrap(original)) || python.is_one_of_several_ranks();
  return unseen ? Obstacle::kUnseenWrites : Obstacle::kNone;
}

void TieTensors(PyObject* original, PyObject* copy) {
  ErrorText error{};
  if (!torch.api.tie(Unwrap(original), Unwrap(copy), &error)) throw std::runtime_error(error.text);
  HookValueReaders();
  SetInterest(kTies, Interest::kEveryCall);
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
  SetInterest(kTies, any_left ? Interest::kEveryCall : Interest::kNothing);
  return true;
}

constexpr Observer kTies = {
    .before_call = [](Call& call) { return call.hook().access == Hook::kNoData || UpdateTies(); },
    .after_call = [](const Call& call, PyObject* /*result*/) { return UpdateTies(&call); },
};

}  // namespace devguard
