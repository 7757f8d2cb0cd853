// Tells the advice rules in guard/advice what only Python's side can see: the tensors behind a
// copy, the time that it took to build them, and the shape of a mask. Needs the GIL.
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/operators.h"

namespace devguard {

extern const Observer kAdvice;

namespace {

[[gnu::hot]] void ShowToAdviceRules(const TensorCopy& copy) {
  // Under a dispatch mode, the copy is booked on a line of the mode's.
  if (copy.caller.through_library || copy.call.expression != copy.caller.expression) return;
  const auto is_pinned = [&] { return torch.api.is_pinned(copy.host.data); };
  const bool worth_timing = RecordTensorCopy({copy.call.event, copy.host, copy.lineage, is_pinned},
                                             copy.caller, CurrentScope().allowed);
  if (worth_timing && Runtime::Get().timeline() != nullptr)
    SetInterest(kAdvice, Interest::kEveryCall);
}

bool StartBuildTimer(Call& call) {
  call.begin_ns = NowNs();
  return true;
}

// The hint for a mask depends on its shape, which the source does not show.
[[gnu::hot]] PyObject* GuardIndexing(const Call& call) {
  PyObject* result = GuardOperator(call);
  PyObject* key = call.positional().front();
  if (result == nullptr || !IsTensor(key) || PlaceOf(key).element_bytes != 1) return result;
  if (!PlaceOf(key).device.is_cuda()) return result;
  const bool partial =
      torch.api.describe(Unwrap(key)).dims != torch.api.describe(Unwrap(call.self())).dims;
  ContainAll(Part::kOrigins, [&] {
    Runtime::Get().ledger().Update(CurrentCallerWithGil().expression, [&](Ledger::Row& row) {
      ++row.habits.masks;
      row.habits.partial_masks += partial ? 1 : 0;
    });
  });
  return result;
}

void HookIndexing() {
  const SlotFinder subscript = [](PyTypeObject* type) {
    return reinterpret_cast<void**>(&type->tp_as_mapping->mp_subscript);
  };
  HookSlot(torch.tensor_base, subscript, Hook::kOne, "__getitem__", GuardIndexing).access =
      Hook::kReads;
}

}  // namespace

constexpr Observer kAdvice = {
    .install = HookIndexing, .on_copy = ShowToAdviceRules, .before_call = StartBuildTimer};

}  // namespace devguard
