#define Py_BUILD_CORE  // For cpython.h.
#include "bindings/success_path.h"

#include "bindings/frames.h"
#include "bindings/gpu_choice.h"
#include "bindings/operators.h"
#include "bindings/position_cache.h"
#include "bindings/python_layer.h"
#include "bindings/races.h"
#include "bindings/tensors.h"
#include "bindings/ties.h"
#include "bindings/tracking.h"
#include "guard/core/clock.h"
#include "guard/core/pace.h"

// Last, because CPython's internal headers define short macros.
#include "bindings/cpython.h"

namespace devguard {
namespace {

[[gnu::hot, gnu::noinline]] PyObject* EnterWithCare(PyObject* self, void* first, void* second,
                                                    void* third, Hook& hook) {
  Call call(hook, self, first, second, third);
  if (hook.dormant) {
    PyObject* result = call.Run();
    return result != nullptr ? result : hook.handler(call.Finished(result));
  }
  if ((alerts & kTimingBuilds) != 0) call.begin_ns = NowNs();
  const bool has_data = hook.access != Hook::kNoData;
  if (has_data && (alerts & kAnyInFlight) != 0 && !CheckForRace(call)) return nullptr;
  if (has_data && (alerts & kTies) != 0 && !UpdateTies()) return nullptr;
  PyObject* result = hook.handler(call);
  if ((alerts & kTies) != 0 && result != nullptr && !UpdateTies(&call)) Py_CLEAR(result);
  if ((alerts & kChoosingGpu) == 0 || result == nullptr || !torch.loaded() || !IsTensor(result))
    return result;
  const Place place = PlaceOf(result);
  if (place.device.is_cuda() && !place.opaque && !NoteGpuResult(place.device)) Py_CLEAR(result);
  return result;
}

[[gnu::always_inline]] inline Caller FindCaller() noexcept {
  cpython::RawFrame* frame = cpython::Running(PyThreadState_Get());
  Position position;
  const bool own = frame != nullptr && positions.Find(cpython::Address(frame), position) &&
                   position.kind == CodeKind::kUser;
  if (own) [[likely]]
    return {position.spot, true};
  return CurrentCallerWithGil();
}

// True for nearly all correct calls. It reads only memory that torch is about to read anyway.
[[gnu::always_inline]] inline bool PlainlyOnOneDevice(PyObject* self, void* tuple, void* keywords,
                                                      const Hook& hook) {
  if (hook.convention != Hook::kTupleAndDict || keywords != nullptr) [[unlikely]]
    return hook.convention == Hook::kNoArguments || hook.crosses;
  constexpr uint32_t kNone = UINT32_MAX;
  uint32_t common = kNone;
  const auto fits = [&](PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    if (type != torch.tensor && type != torch.parameter) {
      return Py_IS_TYPE(type, &PyType_Type) &&
             (type->tp_flags & (Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS)) == 0;
    }
    uint16_t device = 0;
    std::memcpy(&device, static_cast<char*>(Unwrap(object)) + torch.api.device_offset, 2);
    const uint32_t before = std::exchange(common, device);
    return before == kNone || before == device;
  };
  if (self != nullptr && !fits(self)) return false;
  const auto* arguments = static_cast<PyTupleObject*>(tuple);
  for (Py_ssize_t i = 0; i < arguments->ob_base.ob_size; ++i) {
    if (!fits(arguments->ob_item[i])) return false;
  }
  return true;
}

[[gnu::hot, gnu::noinline]] bool NeedsLook(PyObject* self, void* first, void* second, void* third,
                                           Hook& hook) {
  return HasMisfitTensors(Call(hook, self, first, second, third));
}

// Whether the call has run is unknown by now, so it can only fail.
[[gnu::cold, gnu::noinline]] PyObject* OnEscapedException(const std::exception& failure) {
  if (const auto* interruption = dynamic_cast<const Interruption*>(&failure))
    return interruption->error.Restore();
  Runtime::Get().Fail(Part::kGuard, failure.what());
  PyErr_Format(PyExc_RuntimeError, "devguard: internal error: %s", failure.what());
  return nullptr;
}

}  // namespace

[[gnu::hot, gnu::noinline]] PyObject* Enter(PyObject* self, void* first, void* second, void* third,
                                            Hook& hook) try {
  if ((static_cast<int>(!hook.plain) | alerts) != 0) [[unlikely]] {
    // Only a write can race with an upload, and `second` holds the keywords, such as out=.
    const bool harmless =
        alerts == kUploadInFlight && hook.access <= Hook::kReads && second == nullptr;
    if (!hook.plain || !harmless) return EnterWithCare(self, first, second, third, hook);
  }
  // A call that torch may refuse must be known beforehand, because a refusal can leave traces.
  if (!PlainlyOnOneDevice(self, first, second, hook) && NeedsLook(self, first, second, third, hook))
    return EnterWithCare(self, first, second, third, hook);
  // Now, while the interpreter's own data is still in the cache.
  const Caller caller = FindCaller();
  PyObject* result = reinterpret_cast<Hook::Function>(hook.original)(self, first, second, third);
  const bool is_tensor = result != nullptr && Py_IS_TYPE(result, torch.tensor);
  if (is_tensor && TrackIfCommon(hook, self, result, caller)) [[likely]]
    return result;
  Call call(hook, self, first, second, third);
  if (!is_tensor) return hook.handler(call.Finished(result));
  TrackOtherResult(call, result, caller);
  return result;
} catch (const std::exception& failure) {
  return OnEscapedException(failure);
}

}  // namespace devguard
