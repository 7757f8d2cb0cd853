// Where every trampoline leads. A correct call on the GPU begins and ends in Enter(): after torch's
// own work the caches are cold, so each further function would cost more than its instructions.
#define Py_BUILD_CORE  // For frame_layout.h.
#include "bindings/cpython/frames.h"
#include "bindings/cpython/position_cache.h"
#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/device_survey.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"

// Last, because CPython's internal headers define short macros.
#include "bindings/cpython/frame_layout.h"

namespace devguard {
namespace {

[[gnu::cold, gnu::noinline]] PyObject* AfterFailure(const Call& call) {
  for (const auto rescue : ListenersOf<&Observer::rescue>()) {
    if (PyObject* result = rescue(call)) return result;
  }
  Notify<&Observer::on_failure>(call);
  return nullptr;
}

[[gnu::always_inline]] inline PyObject* Intercept(const Call& call) {
  PyObject* result = call.hook().interceptor(call);
  return result != nullptr ? result : AfterFailure(call);
}

[[gnu::hot, gnu::noinline]] bool RunBefore(PyObject* self, void* first, void* second, void* third,
                                           Hook& hook) {
  return hook.before(Call(hook, self, first, second, third));
}

[[gnu::hot, gnu::noinline]] PyObject* EnterSlowly(PyObject* self, void* first, void* second,
                                                  void* third, Hook& hook) {
  Call call(hook, self, first, second, third);
  if (hook.only_on_failure) {
    PyObject* result = call.Run();
    return result != nullptr ? result : Intercept(call.Finished(result));
  }
  if (interests != 0 && !NotifyBeforeCall(call)) return nullptr;
  PyObject* result = Intercept(call);
  if (interests != 0 && result != nullptr && !NotifyAfterCall(call, result)) Py_CLEAR(result);
  return result;
}

[[gnu::always_inline]] inline Caller FindCaller() noexcept {
  cpython::RawFrame* frame = cpython::Running(PyThreadState_Get());
  Position position;
  const bool own = frame != nullptr && positions.Find(cpython::Address(frame), position) &&
                   position.kind == CodeKind::kUser;
  if (own) [[likely]]
    return {position.expression, true};
  return CurrentCallerWithGil();
}

[[gnu::hot, gnu::noinline]] bool HasMisfits(PyObject* self, void* first, void* second, void* third,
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
  if ((static_cast<uint64_t>(!hook.plain) | reinterpret_cast<uintptr_t>(hook.before) | interests) !=
      0) [[unlikely]] {
    if (hook.is_subscript && IsBasicKey(static_cast<PyObject*>(first)))
      return reinterpret_cast<Hook::Function>(hook.original)(self, first, second, third);
    if (hook.before != nullptr && !RunBefore(self, first, second, third, hook)) return nullptr;
    // `second` holds the keywords, such as out=.
    const bool may_write = interests != 0 && (hook.access > Hook::kReads || second != nullptr);
    if (!hook.plain || may_write || AnyWantsEveryCall())
      return EnterSlowly(self, first, second, third, hook);
  }
  // A call that torch may refuse must be known beforehand, because a refusal can leave traces.
  if (!PlainlyOnOneDevice(self, first, second, hook) &&
      HasMisfits(self, first, second, third, hook))
    return EnterSlowly(self, first, second, third, hook);
  // Now, while the interpreter's own data is still in the cache.
  const Caller caller = FindCaller();
  PyObject* result = reinterpret_cast<Hook::Function>(hook.original)(self, first, second, third);
  const bool is_tensor = result != nullptr && Py_IS_TYPE(result, torch.tensor);
  if (is_tensor && TrackIfCommon(hook, self, result, caller)) [[likely]]
    return result;
  Call call(hook, self, first, second, third);
  if (!is_tensor || (hook.sees_host_results && IsOnHost(result)))
    return Intercept(call.Finished(result));
  TrackOtherResult(call, result, caller);
  return result;
} catch (const std::exception& failure) {
  return OnEscapedException(failure);
}

}  // namespace devguard
