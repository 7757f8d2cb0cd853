// Records the origin of each call's result. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_ORIGIN_TRACKING_H_
#define DEVGUARD_BINDINGS_GUARD_ORIGIN_TRACKING_H_

#include "bindings/cpython/frames.h"
#include "bindings/cpython/trampolines.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/tensors.h"
#include "guard/asserts/recent_work.h"
#include "guard/transfers/lost_time.h"
#include "guard/transfers/step_counter.h"

namespace devguard {

void Track(const Call& call, PyObject* result);

// May run Python, so no pointer to an Origin outlasts it.
void RingAlarm();
[[gnu::always_inline]] inline void RingAlarmIfDue() {
  if (step_counter.AlarmIsDue()) [[unlikely]]
    RingAlarm();
}

[[gnu::always_inline]] inline void NoteGpuWork(const Caller& caller) {
  step_counter.OnWork(caller.expression, caller.direct);
  lost_time.OnGpuCall();
  recent_work.Note(WorkKind::kOperator, caller.expression, step_counter.clean_syncs());
  RingAlarmIfDue();
}

inline bool IsArrayOrMap(PyObject* object) {
  return IsNumpyArray(object) || std::strcmp(Py_TYPE(object)->tp_name, "memmap") == 0;
}

// Without a call. The first byte of a device is its type, and the CPU's is 0.
[[gnu::always_inline]] inline bool IsOnHost(PyObject* tensor) {
  return static_cast<const char*>(Unwrap(tensor))[torch.api.device_offset] == 0;
}

// Most results are new on the GPU, views there, or written in place there, and need no look at the
// arguments or in the table. Returns false for any other tensor.
[[gnu::always_inline]] inline bool TrackCommonResult(PyObject* self, PyObject* result,
                                                     const Caller& caller, bool is_filled = false) {
  if (IsOnHost(result)) return false;
  if (result != self) [[likely]] {
    const SeenStorage storage =
        Py_REFCNT(result) == 1 ? torch.api.watch_if_new(Unwrap(result)) : SeenStorage{};
    if (storage.made == nullptr) return storage.known;
    origins->Adopt({.storage = storage.made,
                    .made = caller.expression,
                    .waits = is_filled ? step_counter.waits() : uint16_t{0}});
  }
  NoteGpuWork(caller);
  return true;
}

// The same for .to() and its kin: a cast on the GPU, or the first move of a CPU tensor.
bool TrackCommonCopy(PyObject* self, PyObject* result, const Caller& caller);

[[gnu::always_inline]] inline bool TrackIfCommon(const Hook& hook, PyObject* self, PyObject* result,
                                                 const Caller& caller) {
  return hook.copies
             ? (result == self && !IsOnHost(result)) || TrackCommonCopy(self, result, caller)
             : TrackCommonResult(self, result, caller, hook.fills_result);
}

// For all other results: a tensor on the CPU, another copy or a tuple.
void TrackOtherResult(const Call& call, PyObject* result, const Caller& caller);

// For a tensor that devguard itself has moved in place.
void TrackRelocation(const Origin* before, Device source, PyObject* tensor,
                     ExpressionId expression);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_ORIGIN_TRACKING_H_
