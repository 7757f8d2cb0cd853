// A call's tensors with their history, looked up once for all who record it. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_KNOWN_OPERANDS_H_
#define DEVGUARD_BINDINGS_GUARD_KNOWN_OPERANDS_H_

#include "absl/container/inlined_vector.h"
#include "bindings/guard/origin_lookup.h"

namespace devguard {

// It holds copies, since a pointer to an Origin does not last. Only CPU tensors have a history.
struct KnownOperand {
  [[gnu::always_inline]] KnownOperand(PyObject* tensor, Call::Position position)
      : tensor(tensor), position(position), place(PlaceOf(tensor)) {
    if (const Origin* origin = place.device.is_cpu() ? FindOrigin(place) : nullptr) {
      step = origin->step;
      lineage = origin->lineage;
      stands_in = origin->aliasing.stand_in != StandIn::kNo;
    }
  }

  PyObject* tensor;
  Call::Position position;
  Place place;
  StepId step = kNoStep;
  Lineage lineage;
  bool stands_in = false;
  bool is_in_list = false;
  bool is_written = false;
};
using KnownOperands = absl::InlinedVector<KnownOperand, 4>;

[[gnu::hot]] inline KnownOperands OperandsOf(const Call& call, bool with_lists = true) {
  KnownOperands operands;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (!with_lists && !IsTensor(argument)) return;
    ForEachTensor(argument, [&](PyObject* tensor) {
      operands.emplace_back(tensor, position).is_in_list = tensor != argument;
    });
  });
  return operands;
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_KNOWN_OPERANDS_H_
