#include "bindings/transfers.h"

#include "absl/strings/str_cat.h"
#include "bindings/frames.h"
#include "bindings/python_layer.h"
#include "bindings/trampolines.h"
#include "cupti_hooks/activity.h"
#include "cupti_hooks/subscription.h"
#include "guard/core/expected_copies.h"
#include "guard/core/intake.h"
#include "guard/core/runtime.h"

namespace devguard {
namespace {

constexpr char kProfilerGap[] = "nothing was counted while torch.profiler had CUPTI";

// Guarded by the GIL.
bool cuda_started = false;
bool profiling = false;
bool has_profiled = false;
bool subscribed = false;

// With the mode off, only a scope can want the events.
[[gnu::always_inline]] inline bool IsCounting(Runtime& runtime) {
  return runtime.Works(Part::kTransfers) &&
         (runtime.options().mode != Mode::kOff || runtime.accounts().any());
}

constinit ExpectedCopies expected_copies;

[[gnu::hot]] void Record(const TransferEvent& event) {
  Runtime& runtime = Runtime::Get();
  if (!IsCounting(runtime)) return runtime.in_flight().Clear();
  try {
    Caller caller = CurrentCaller();
    if (caller.spot == kNowhere && event.bytes > 0)
      caller = {expected_copies.Take(event.kind, event.bytes), false, true};
    Accounts& accounts = runtime.accounts();
    TakeTransfer(event, caller,
                 accounts.any() ? accounts.Charge(CurrentTask(), caller.spot, event) : RuleSet());
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kTransfers, failure.what());
    runtime.accounts().SetBlind(failure.what());
  }
}

void RecordOrder(Fence from, Fence to, bool replaces) {
  Runtime::Get().in_flight().Order(from, to, replaces);
}

void RecordLaunch(uint32_t correlation) {
  if (Timeline* timeline = Runtime::Get().timeline())
    timeline->AddLaunch(correlation, CurrentCaller().spot);
}

void RecordCapturedCopy() {
  Runtime& runtime = Runtime::Get();
  if (runtime.timeline() == nullptr)
    runtime.NoteGap(Part::kTransfers, "copies inside CUDA graphs are only counted with a timeline");
}

void NoteBlindness(absl::string_view reason) {
  Runtime& runtime = Runtime::Get();
  runtime.NoteGap(Part::kTransfers, reason);
  if (!runtime.options().timeline.empty()) runtime.NoteGap(Part::kTimeline, reason);
  runtime.accounts().SetBlind(reason);
  runtime.in_flight().Clear();
}

void Subscribe(absl::string_view when) {
  if (!cuda_started) return;
  if (profiling) return NoteBlindness(kProfilerGap);
  const absl::Status status =
      SubscribeToCupti({{Record, RecordOrder}, TakeSyncEnd, RecordLaunch, RecordCapturedCopy});
  subscribed = status.ok();
  if (!subscribed)
    return NoteBlindness(absl::StrCat("nothing was counted", when, ": ", status.message()));
  Runtime::Get().accounts().SetBlind("");
  FollowTimelineOption();
}

// Subscribing any earlier would load the driver into a process that may still fork.
PyObject* AfterCudaStarts(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr) CudaHasStarted();
  return result;
}

PyObject* BeforeProfiler(const Call& call) {
  YieldCupti(true);
  return call.Run();
}

PyObject* AfterProfiler(const Call& call) {
  PyObject* result = call.Run();
  YieldCupti(false);
  return result;
}

}  // namespace

// Also after an earlier failure: each library that starts may bring CUPTI with it.
void CudaHasStarted() {
  cuda_started = true;
  if (!subscribed && !has_profiled && !Runtime::Get().simulated())
    ContainAll(Part::kTransfers, [] { Subscribe(""); });
}

void YieldCupti(bool yield) {
  has_profiled = true;
  if (std::exchange(profiling, yield) && !yield)
    ContainAll(Part::kTransfers, [] { Subscribe(" after torch.profiler"); });
  if (!yield || !std::exchange(subscribed, false)) return;
  StopActivity();
  UnsubscribeFromCupti();
  NoteBlindness(kProfilerGap);
}

void ExpectCopy(bool upload, int64_t bytes) {
  expected_copies.Add(upload ? TransferKind::kHostToDevice : TransferKind::kDeviceToHost, bytes,
                      CurrentCallerWithGil().spot);
}

void WatchCudaTransfers() {
  const py::module_ torch = py::module_::import("torch");
  const py::object autograd = torch.attr("_C").attr("_autograd");
  HookIfPresent(torch.attr("_C").ptr(), "_cuda_init", AfterCudaStarts);
  HookIfPresent(autograd.ptr(), "_prepare_profiler", BeforeProfiler);
  HookIfPresent(autograd.ptr(), "_disable_profiler", AfterProfiler);
  profiling = has_profiled = autograd.attr("_profiler_enabled")().cast<bool>();
  if (torch.attr("cuda").attr("is_initialized")().cast<bool>()) {
    cuda_started = true;
    Runtime::Get().NoteGap(Part::kTransfers, "nothing was counted before devguard was imported");
  }
  Subscribe("");
}

void FollowTimelineOption() {
  Runtime& runtime = Runtime::Get();
  runtime.timeline_writer().FollowOptions();
  if (!subscribed) return;
  if (runtime.options().mode != Mode::kOff) runtime.timeline_writer().Open();
  const bool wanted = runtime.timeline() != nullptr;
  QuickClock::Calibrate(/*exact=*/wanted);
  WatchDriverCalls(CallGroup::kLaunches, wanted);
  if (!wanted) return StopActivity();
  if (const absl::Status status = StartActivity(has_profiled); !status.ok())
    runtime.NoteGap(Part::kTimeline, status.message());
}

bool SyncsAreWatched() {
  Runtime& runtime = Runtime::Get();
  return (subscribed || runtime.simulated()) && IsCounting(runtime);
}

void WatchOrdering() { WatchDriverCalls(CallGroup::kOrdering, true); }

const EventSink& SimulatorSink() {
  static constexpr EventSink kSink = {[](const TransferEvent& event) {
                                        if (IsCounting(Runtime::Get()))
                                          Runtime::Get().timeline_writer().Open();
                                        Record(event);
                                      },
                                      RecordOrder};
  return kSink;
}

}  // namespace devguard
