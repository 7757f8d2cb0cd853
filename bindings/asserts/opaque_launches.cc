#include "bindings/asserts/opaque_launches.h"

#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/host_pointers.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "bindings/guard/transfer_feed.h"
#include "guard/asserts/recent_work.h"
#include "guard/base/uncounted.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

template <WorkKind kKind>
bool NoteLaunch(const Call& call) {
  if (kKind == WorkKind::kRawPointer && !DeviceOf(call.self()).is_cuda()) {
    if (DeviceOf(call.self()).is_cpu()) NoteHostPointer(call.self());
    return true;
  }
  // None switches compiling off.
  if (kKind == WorkKind::kCompiled && !call.positional().empty() &&
      call.positional().front() == Py_None)
    return true;
  if (kKind == WorkKind::kGraphReplay && !call.positional().empty()) {
    NoteGraphReplay();
    for (const auto listener : ListenersOf<&Observer::before_replay>()) {
      if (!listener(call.positional().front())) return false;
    }
  }
  recent_work.Note(kKind, CurrentCallerWithGil().expression, step_counter.clean_syncs());
  return true;
}

// One for each kind, because hooks with the same function and interceptor are shared.
template <WorkKind kKind>
PyObject* RunLaunch(const Call& call) {
  // The operators in a replay are torch's own, with which it sets its generators' state.
  if (kKind == WorkKind::kGraphReplay) return Uncounted(), call.Run();
  return call.Run();
}

template <WorkKind kKind>
void NoteLaunchesOf(const std::vector<Hook*>& hooks) {
  for (Hook* hook : hooks) {
    hook->before = NoteLaunch<kKind>;
    hook->only_on_failure = kKind != WorkKind::kGraphReplay;
  }
}

}  // namespace

void WatchOpaqueLaunches() {
  using enum WorkKind;
  NoteLaunchesOf<kGraphReplay>(HookPrivate(PrivateFunction::kReplayGraph, RunLaunch<kGraphReplay>));
  NoteLaunchesOf<kCompiled>(HookPrivate(PrivateFunction::kEnterCompiledCode, RunLaunch<kCompiled>));
  NoteLaunchesOf<kRawPointer>(
      {&HookRequired(TensorBaseType(), "data_ptr", RunLaunch<kRawPointer>)});
}

}  // namespace devguard
