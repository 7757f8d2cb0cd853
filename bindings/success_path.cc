#define Py_BUILD_CORE  // For cpython.h.
#include "bindings/success_path.h"

#include "bindings/frames.h"
#include "bindings/gpu_choice.h"
#include "bindings/position_cache.h"
#include "bindings/races.h"
#include "bindings/tensors.h"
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
  const bool may_race =
      hook.access != Hook::kNoData && (alerts & (kUploadInFlight | kDownloadInFlight)) != 0;
  PyObject* result = may_race ? GuardInFlight(call) : hook.handler(call);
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

}  // namespace

[[gnu::hot, gnu::noinline]] PyObject* Enter(PyObject* self, void* first, void* second, void* third,
                                            Hook& hook) {
  if ((static_cast<int>(!hook.plain) | static_cast<int>(hook.look_first) | alerts) != 0)
      [[unlikely]] {
    // Only a write can race with an upload, and `second` holds the keywords, such as out=.
    const bool harmless =
        alerts == kUploadInFlight && hook.access != Hook::kWrites && second == nullptr;
    if (!hook.plain || hook.look_first || !harmless)
      return EnterWithCare(self, first, second, third, hook);
  }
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
}

}  // namespace devguard
