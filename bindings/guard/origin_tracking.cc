#include "bindings/guard/origin_tracking.h"

#include "bindings/guard/host_lineage.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/step_recording.h"
#include "bindings/guard/tensor_copies.h"
#include "bindings/guard/tensors.h"
#include "guard/process/runtime.h"

namespace devguard {
namespace {

// The call has succeeded, so a failure in `work` only switches origins off.
template <typename Work>
[[gnu::always_inline]] inline void RecordingOrigins(const Work& work) {
  Runtime& runtime = Runtime::Get();
  if (!runtime.Works(Part::kOrigins)) return;
  try {
    work();
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kOrigins, failure.what());
  }
}

[[gnu::noinline]] void TrackMove(const Call& call, PyObject* from, PyObject* to,
                                 const Caller& caller) {
  const Place source = PlaceOf(from);
  const Place result = PlaceOf(to);
  const Move move{caller.expression, source.device, result.device, ResultIsDiscarded()};
  const bool is_known = FindOrigin(result) != nullptr;
  Origin* before = FindOrigin(source);
  if (move.discarded && source.storage != nullptr) {
    (before != nullptr ? *before : origins->Insert(source.storage)).Add(move);
  } else if (!is_known) {
    Origin origin = Origin::Moved(before, move);
    if (source.device.is_cuda() && result.device.is_cpu())
      origin.lineage = {Lineage::kDownloaded, 0, false, caller.expression};
    origins->Insert(result.storage) = std::move(origin);
  }
  NoteCopy(from, to, caller);
  if (result.device.is_cpu() && !move.discarded)
    RecordStep(Step::kDownload, call, OperandsOf(call), to, caller);
  if (!move.discarded) Notify<&Observer::on_move>(from, to, caller);
}

[[gnu::hot]] void TrackTensor(const Call& call, PyObject* tensor, const Caller& caller,
                              bool is_part) {
  const Place result = PlaceOf(tensor);
  if (result.storage == nullptr) return;

  KnownOperands operands = OperandsOf(call, /*with_lists=*/result.device.is_cpu());
  const KnownOperand* first = nullptr;
  bool stands_in = false;
  for (const KnownOperand& operand : operands) {
    if (operand.is_in_list) continue;
    if (operand.place.storage == result.storage) {
      if (result.device.is_cpu() && IsWritten(call, operand.position))
        RecordStep(Step::kWrite, call, std::move(operands), tensor, caller);
      return;
    }
    if (first == nullptr) first = &operand;
    stands_in |= operand.stands_in && result.device.is_cpu();
  }
  if (call.hook().copies && first != nullptr && first->place.device != result.device)
    return TrackMove(call, first->tensor, tensor, caller);
  if (FindOrigin(result) != nullptr) return;

  Origin& origin = origins->Insert(result.storage);
  origin.made = caller.expression;
  if (stands_in) origin.aliasing.stand_in = StandIn::kLikely;
  if (result.device.is_cpu())
    origin.lineage = LineageOf(call, operands, tensor, result, caller.expression);
  if (first == nullptr) {
    origin.is_from_host_data = call.hook().copies;
    origin.aliasing.made_by_library = !caller.direct;
    if (result.device.is_cpu() && !call.positional().empty() &&
        IsArrayOrMap(call.positional().front()) && torch.api.sharing(Unwrap(tensor)).is_foreign) {
      origin.aliasing.array = call.positional().front();
      origin.aliasing.array_data = torch.api.describe(Unwrap(tensor)).data;
    }
  }
  if (result.device.is_cpu())
    return RecordStep(is_part ? Step::kPart : Step::kResult, call, std::move(operands), tensor,
                      caller);
  if (!result.device.is_cuda()) return;
  if (first != nullptr) {
    NoteGpuWork(caller);
  } else if (call.hook().copies && !call.positional().empty()) {
    Notify<&Observer::on_upload>(call.positional().front(), tensor, caller);
  }
}

}  // namespace

[[gnu::cold]] void RingAlarm() {
  Notify<&Observer::on_alarm>();
  torch.api.drop_unwatched();
}

[[gnu::hot]] void Track(const Call& call, PyObject* result) {
  if (call.hook().convention == Hook::kSetItem && IsOnHost(call.self()))
    RecordingOrigins([&] {
      RecordStep(Step::kWrite, call, OperandsOf(call), call.self(), CurrentCallerWithGil());
    });
  const bool is_tensor = IsTensor(result);
  if ((!is_tensor && !PyTuple_Check(result)) || (call.hook().copies && result == call.self()))
    return RingAlarmIfDue();
  const Caller caller = CurrentCallerWithGil();
  if (!is_tensor || !TrackIfCommon(call.hook(), call.self(), result, caller))
    TrackOtherResult(call, result, caller);
}

[[gnu::hot]] bool TrackCommonCopy(PyObject* self, PyObject* result, const Caller& caller) {
  if (self == nullptr || !IsTensor(self) || Py_REFCNT(result) != 1) return false;
  const Place source = PlaceOf(self);
  const Place target = PlaceOf(result);
  if (source.device == target.device) {
    const bool is_tracked = TrackCommonResult(self, result, caller);
    if (is_tracked && target.can_index())
      RecordingOrigins([&] { Notify<&Observer::on_cast_to_index>(self, result); });
    return is_tracked;
  }
  if (!source.device.is_cpu() || ResultIsDiscarded()) return false;
  // A RecentResult has no room for earlier moves.
  const Origin* before = origins->FindOnHost(source.storage);
  if (before != nullptr && before->moves) return false;
  void* storage = torch.api.watch_if_new(Unwrap(result)).made;
  if (storage == nullptr) return false;
  origins->Adopt({storage, caller.expression, true, target.device.index});
  RecordingOrigins([&] {
    NoteCopy(self, result, caller);
    Notify<&Observer::on_move>(self, result, caller);
  });
  RingAlarmIfDue();
  return true;
}

[[gnu::hot]] void TrackOtherResult(const Call& call, PyObject* result, const Caller& caller) {
  RecordingOrigins([&] {
    ForEachTensor<1>(result, [&](PyObject* tensor) {
      if (tensor == result || !TrackCommonResult(nullptr, tensor, caller))
        TrackTensor(call, tensor, caller, tensor != result);
    });
  });
  RingAlarmIfDue();
}

void TrackRelocation(const Origin* before, Device source, PyObject* tensor,
                     ExpressionId expression) {
  const Place place = PlaceOf(tensor);
  if (FindOrigin(place) != nullptr) return;
  origins->Insert(place.storage) = Origin::Moved(before, {expression, source, place.device});
}

}  // namespace devguard
