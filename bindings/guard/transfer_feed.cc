#include "bindings/guard/transfer_feed.h"

#include "absl/strings/str_cat.h"
#include "bindings/cpython/frames.h"
#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/scopes.h"
#include "cupti_hooks/activity.h"
#include "cupti_hooks/driver_objects.h"
#include "cupti_hooks/subscription.h"
#include "guard/process/outputs.h"
#include "guard/process/record_transfer.h"
#include "guard/process/runtime.h"
#include "guard/transfers/expected_copies.h"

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
         (runtime.options().mode != Mode::kOff || open_blocks.load(std::memory_order_relaxed) > 0);
}

constinit ExpectedCopies expected_copies;

[[gnu::hot]] void Record(const TransferEvent& event) {
  Runtime& runtime = Runtime::Get();
  if (!IsCounting(runtime)) return runtime.stream_order().Clear();
  try {
    Caller caller = CallerOfTransfer();
    if (caller.expression == kNowhere && event.bytes > 0)
      caller = {expected_copies.Take(event.kind, event.bytes), false, true};
    RecordTransfer(
        event, caller,
        open_blocks.load(std::memory_order_relaxed) > 0 ? CoveringBlocks() : ScopeBlocks{});
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kTransfers, failure.what());
  }
}

void RecordOrder(const Fence& from, const Fence& to) {
  Runtime::Get().stream_order().Order(from, to);
}

void RecordReached(const Fence& fence) {
  Runtime::Get().stream_order().Await(TransferEvent::kFence, fence);
}

void RecordLaunch(uint32_t correlation) {
  if (Timeline* timeline = Runtime::Get().timeline())
    timeline->AddLaunch(correlation, CurrentCaller().expression);
}

void RecordCapturedCopy() {
  ForgetThisThreadsCopy();
  Runtime& runtime = Runtime::Get();
  if (runtime.timeline() == nullptr)
    runtime.NoteGap(Part::kTransfers, "copies inside CUDA graphs are only counted with a timeline");
}

void NoteBlindness(absl::string_view reason) {
  Runtime& runtime = Runtime::Get();
  runtime.NoteGap(Part::kTransfers, reason);
  if (!runtime.options().timeline.empty()) runtime.NoteGap(Part::kTimeline, reason);
  if (runtime.Works(Part::kTransfers)) runtime.outages().Begin(Part::kTransfers, reason);
  runtime.stream_order().Clear();
}

void Subscribe(absl::string_view when) {
  if (!cuda_started) return;
  if (profiling) return NoteBlindness(kProfilerGap);
  const absl::Status status =
      SubscribeToCupti({{Record, RecordOrder, RecordReached},
                        RecordSyncEnd,
                        RecordLaunch,
                        RecordCapturedCopy,
                        WatchOrdering,
                        [] { Runtime::Get().stream_order().Clear(); },
                        [](const char* cause) { Runtime::Get().Fail(Part::kTransfers, cause); }});
  subscribed = status.ok();
  if (!subscribed)
    return NoteBlindness(absl::StrCat("nothing was counted", when, ": ", status.message()));
  if (Runtime::Get().Works(Part::kTransfers)) Runtime::Get().outages().End(Part::kTransfers);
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
  if (!subscribed && !Runtime::Get().simulated())
    ContainAll(Part::kTransfers, [] { Subscribe(""); });
}

// pin_memory() starts the driver without torch's own start-up call.
void BeforePinning() {
  if (cuda_started) return;
  ContainAll(Part::kTransfers, [] {
    if (TorchCuda().attr("is_available")().cast<bool>()) CudaHasStarted();
  });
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
                      CurrentCallerWithGil().expression);
}

void WatchCudaTransfers() {
  HookPrivate(PrivateFunction::kStartCuda, AfterCudaStarts);
  HookPrivate(PrivateFunction::kPrepareProfiler, BeforeProfiler);
  HookPrivate(PrivateFunction::kDisableProfiler, AfterProfiler);
  profiling = has_profiled = ProfilerIsRunning();
  if (TorchCuda().attr("is_initialized")().cast<bool>()) {
    cuda_started = true;
    Runtime::Get().NoteGap(Part::kTransfers, "nothing was counted before devguard was imported");
  }
  Subscribe("");
  Runtime::Get().ExpectRaceChecks();
}

void FollowTimelineOption() {
  Runtime& runtime = Runtime::Get();
  runtime.timeline_writer().CloseUnless(runtime.options().timeline);
  if (!subscribed) return;
  if (runtime.options().mode != Mode::kOff) OpenTimeline();
  const bool wanted = runtime.timeline() != nullptr;
  QuickClock::Calibrate(/*exact=*/wanted);
  WatchDriverCalls(CallGroup::kLaunches, wanted);
  if (!wanted) return StopActivity();
  const ActivityListener listener{
      [] { return Runtime::Get().timeline(); },
      [](const char* cause) { Runtime::Get().Fail(Part::kTimeline, cause); },
      [](TimelineWriter::Flush flush) { Runtime::Get().timeline_writer().SetSource(flush); }};
  if (const absl::Status status = StartActivity(listener, has_profiled); !status.ok())
    runtime.NoteGap(Part::kTimeline, status.message());
}

bool SyncsAreWatched() {
  Runtime& runtime = Runtime::Get();
  return (subscribed || runtime.simulated()) && IsCounting(runtime);
}

bool IsProfiling() { return profiling; }

void WatchOrdering() { WatchDriverCalls(CallGroup::kOrdering, true); }

Fence CurrentStream(Device device) {
  const uintptr_t handle = CurrentRawStream(device.index);
  if (!Runtime::Get().simulated())
    return DriverObjects::Get().StreamFence(handle, Fence::kAnyDevice);
  return {handle == 0 ? Fence::kBlockingStream : Fence::kNonBlockingStream, handle};
}

const EventSink& SimulatorSink() {
  static constexpr EventSink kSink = {[](const TransferEvent& event) {
                                        if (IsCounting(Runtime::Get())) OpenTimeline();
                                        Record(event);
                                      },
                                      RecordOrder, RecordReached};
  return kSink;
}

}  // namespace devguard
