#include "bindings/success_path.h"

#include "bindings/frames.h"
#include "bindings/races.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"
#include "guard/core/clock.h"
#include "guard/core/pace.h"

namespace devguard {
namespace {

[[gnu::noinline]] PyObject* EnterWithCare(PyObject* self, void* first, void* second, void* third,
                                          Hook& hook) {
  Call call(hook, self, first, second, third);
  if ((alerts & kTimingBuilds) != 0) call.begin_ns = NowNs();
  const bool may_race =
      hook.access != Hook::kNoData && (alerts & (kUploadInFlight | kDownloadInFlight)) != 0;
  return may_race ? GuardInFlight(call) : hook.handler(call);
}

[[gnu::noinline]] PyObject* HandOver(PyObject* self, void* first, void* second, void* third,
                                     Hook& hook, PyObject* result) {
  return hook.handler(Call(hook, self, first, second, third).Finished(result));
}

}  // namespace

[[gnu::hot, gnu::noinline]] PyObject* Enter(PyObject* self, void* first, void* second, void* third,
                                            Hook& hook) {
  // Only a write can race with an upload, and `second` holds the keywords, such as out=.
  const bool alert = alerts > kUploadInFlight ||
                     (alerts != 0 && (hook.access == Hook::kWrites || second != nullptr));
  if (!hook.plain || hook.look_first || alert) [[unlikely]]
    return EnterWithCare(self, first, second, third, hook);
  PyObject* result = reinterpret_cast<Hook::Function>(hook.original)(self, first, second, third);
  if (result == nullptr || !Py_IS_TYPE(result, torch.tensor) || !TrackCommonResult(self, result))
      [[unlikely]] {
    return HandOver(self, first, second, third, hook, result);
  }
  return result;
}

}  // namespace devguard
