#include "bindings/guard/ledger_source.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/transfer_feed.h"
#include "cupti_hooks/activity.h"
#include "cupti_hooks/driver_objects.h"
#include "cupti_hooks/subscription.h"
#include "guard/base/uncounted.h"
#include "guard/import_slots/loaded_library.h"
#include "guard/import_slots/patcher.h"
#include "guard/import_slots/runtime_calls.h"
#include "guard/process/outputs.h"
#include "guard/transfers/step_counter.h"

namespace devguard {

extern const Observer kLedgerSource;

namespace {

enum class Source : uint8_t { kNone, kCupti, kSharedCupti, kImportSlots };

struct SourceState {
  pid_t cuda_process = 0;  // That has started CUDA. Its forked children cannot use it.
  Source source = Source::kNone;
  bool sees_all_calls = false;
  bool has_hooked_loads = false;
  bool has_profiled = false;
  bool has_watched_kernels = false;
  bool is_capturing = false;
  bool timeline_is_due = false;
  std::string profiler;      // That has CUPTI for now.
  std::string lasting_tool;  // That has it for good.
  std::string refusal;       // Of CUPTI, which is not asked again until something has changed.
  std::string beyond_slots;  // A library.
  LoadCounts patched;
  // These two are also used without the GIL.
  std::atomic<bool> has_checked_scope = false;
  std::atomic<bool> expects_unseen_calls = false;
};

SourceState& State() {
  static auto* const state = new SourceState;
  return *state;
}

// Whether a call that goes unseen could make a budget or strict mode pass. Needs no GIL.
bool IsChecked() {
  return State().has_checked_scope || Runtime::Get().options().mode == Mode::kStrict;
}

// Needs no GIL.
void OnUnseenCalls(const char* library, Unseen unseen) noexcept {
  Runtime& runtime = Runtime::Get();
  if (!RuntimeCallsAreReported() || !IsCounting(runtime)) return;
  // Taking CUPTI needs the GIL, so that is left to the end of this operator.
  if (unseen == Unseen::kRecurring && !State().expects_unseen_calls.exchange(true))
    step_counter.SetAlarm(0, 0);
  try {
    if (unseen == Unseen::kPerhaps) {
      for (const auto& block : open_blocks > 0 ? CoveringBlocks() : ScopeBlocks{})
        block->unseen_library = library;
      return;
    }
    DoubtOrder();
    const std::string reason =
        absl::StrCat("copies and syncs inside ", library, " were not counted without CUPTI");
    runtime.NoteGap(Part::kTransfers, reason);
    if (IsChecked()) runtime.outages().Interrupt(Part::kTransfers, reason);
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kTransfers, failure.what());
  }
}

// A library's slots cannot be patched while it loads, or if it is gone again at once.
void NoteBriefLibrary(const char* which) {
  if (State().source != Source::kImportSlots) return;
  DoubtOrder();
  OnUnseenCalls(which, Unseen::kPerhaps);
}

void ChooseSource();

// Returns the file name of a new library that uses CUDA, or nothing.
std::string PatchWithoutGil() {
  const LoadCounts counts = LoadCounts::Now();
  if (counts == State().patched) return "";
  if (counts.unloaded != State().patched.unloaded)
    NoteBriefLibrary("a library that has been unloaded");
  std::string newcomer;
  {
    // This waits for a thread that is loading a library, whose constructor may need the GIL.
    const py::gil_scoped_release unlocked;
    newcomer = PatchNewLibraries();
  }
  State().patched = counts;
  return newcomer;
}

PyObject* AroundPythonLoads(const Call& call) {
  CatchUpWithLibraries();  // Those that native code has loaded have been running unseen.
  PyObject* result = call.Run();
  if (result == nullptr || State().source != Source::kImportSlots) return result;
  ContainAll(Part::kTransfers, [] {
    if (!PatchWithoutGil().empty()) NoteBriefLibrary("a library that was being loaded");
    ChooseSource();
  });
  return result;
}

// May release the GIL.
void PrepareSlots() {
  if (!State().beyond_slots.empty() && !torch_is_imported) return;
  if (!std::exchange(State().has_hooked_loads, true)) {
    SetUnseenCallListener(OnUnseenCalls);
    HookRequired(py::module_::import("_imp"), "create_dynamic", AroundPythonLoads);
    HookRequired(py::module_::import("_ctypes"), "dlopen", AroundPythonLoads);
  }
  const std::string late = PatchWithoutGil();
  if (!late.empty()) OnUnseenCalls(late.c_str(), Unseen::kOnce);
}

// Detaching would undo what another tool has set up. It may also wait for the GPU, which would
// spoil a capture.
bool MayDetachCupti() {
  const SourceState& state = State();
  return state.profiler.empty() && state.lasting_tool.empty() &&
         !DriverObjects::Get().IsAnyCaptured();
}

// Meanwhile the slots notice other threads' calls, so that no wait is missed.
void SwitchTo(Source source) {
  const Source old = std::exchange(State().source, source);
  if (old == Source::kNone) DriverObjects::Get().Reset(/*complete=*/GpusWithContext().empty());
  if (old != Source::kNone) StartRuntimeCalls(ListenerBetweenSources());
  if (source == Source::kImportSlots) {
    StopActivity();
    Runtime::Get().timeline_writer().Pause();
    if (old == Source::kCupti && MayDetachCupti()) DetachCupti();
    UnsubscribeFromCupti();
    StartRuntimeCalls(CudaListener());
  } else {
    WatchTransferCalls();
    StopRuntimeCalls();
  }
}

// Returns why CUPTI cannot be had, or nothing.
std::string TakeCupti(const std::string& unseen_library) {
  SourceState& state = State();
  if (Runtime::Get().options().ledger_source == LedgerSource::kImports)
    return "'ledger_source' is 'imports'";
  const std::string& tool = state.profiler.empty() ? state.lasting_tool : state.profiler;
  if (!tool.empty()) return tool + " had CUPTI";
  if (state.source == Source::kCupti) return "";
  if (state.refusal.empty()) {
    const absl::Status status = SubscribeToCupti(CudaListener(), /*shared=*/false);
    if (status.ok()) SwitchTo(Source::kCupti);
    state.refusal = std::string(status.message());
    // A shared subscription gives no records, so only a library beyond the slots is worth one.
    if (absl::IsAlreadyExists(status) && !unseen_library.empty() &&
        SubscribeToCupti(CudaListener(), /*shared=*/true).ok())
      SwitchTo(Source::kSharedCupti);
  }
  return state.refusal;
}

void NoteCoverage(const std::string& unseen_library, const std::string& obstacle) {
  Runtime& runtime = Runtime::Get();
  State().sees_all_calls = unseen_library.empty();
  if (!runtime.Works(Part::kTransfers)) return;
  if (unseen_library.empty()) return runtime.outages().End(Part::kTransfers);
  const std::string reason =
      absl::StrCat("the copies and syncs of ", unseen_library, " were not counted: ", obstacle);
  runtime.NoteGap(Part::kTransfers, reason);
  runtime.outages().Begin(Part::kTransfers, reason);
  DoubtOrder();
  DriverObjects::Get().MarkIncomplete();
}

void RecordTimelineIfDue(const std::string& obstacle) {
  Runtime& runtime = Runtime::Get();
  if (State().timeline_is_due && !obstacle.empty())
    runtime.NoteGap(Part::kTimeline, "nothing was recorded while " + obstacle);
  if (State().source == Source::kCupti && runtime.options().mode != Mode::kOff) OpenTimeline();
  const bool wanted = runtime.timeline() != nullptr;
  QuickClock::Calibrate(/*exact=*/wanted);
  WatchLaunches(LaunchWatch::kTimeline, wanted);
  if (!wanted) return StopActivity();
  const ActivityListener listener{
      [] { return Runtime::Get().timeline(); },
      [](const char* cause) { Runtime::Get().Fail(Part::kTimeline, cause); },
      [](TimelineWriter::Flush flush) { Runtime::Get().timeline_writer().SetSource(flush); }};
  if (const absl::Status status = StartActivity(listener, State().has_profiled); !status.ok())
    runtime.NoteGap(Part::kTimeline, status.message());
}

void ChooseSource() {
  SourceState& state = State();
  Runtime& runtime = Runtime::Get();
  if (state.cuda_process != getpid() || runtime.simulated()) return;
  PrepareSlots();
  // From here on the GIL is held, so no other thread can act on a choice that is out of date.
  const std::string unseen_library =
      state.beyond_slots.empty() ? LibraryBeyondSlots() : state.beyond_slots;
  // Attaching CUPTI again each time that the watch wakes would cost more than keeping it.
  const bool wants_kernels = runtime.stream_order().is_watching() || state.is_capturing;
  state.has_watched_kernels |= wants_kernels && AnyLibraryHasKernels();
  const bool wants_cupti = runtime.options().ledger_source == LedgerSource::kCupti ||
                           state.timeline_is_due || IsChecked() || !unseen_library.empty() ||
                           state.expects_unseen_calls || state.has_watched_kernels;
  const std::string obstacle = wants_cupti ? TakeCupti(unseen_library) : "";
  const bool shares = state.source == Source::kSharedCupti && obstacle == state.refusal;
  if ((wants_cupti && obstacle.empty()) || shares) {
    NoteCoverage("", "");
  } else {
    if (state.source != Source::kImportSlots) SwitchTo(Source::kImportSlots);
    NoteCoverage(unseen_library, obstacle);
  }
  WatchLaunches(LaunchWatch::kAccesses, wants_kernels);
  RecordTimelineIfDue(obstacle);
}

void ChooseSourceContained() { ContainAll(Part::kTransfers, ChooseSource); }

// Asks CUPTI again after a refusal: each library that starts may bring it along.
void CudaHasStarted() {
  State().cuda_process = getpid();
  if (State().source != Source::kSharedCupti) State().refusal.clear();
  ChooseSourceContained();
}

// Starting any earlier would load the driver into a process that may still fork.
PyObject* AfterCudaStarts(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr) CudaHasStarted();
  return result;
}

PyObject* BeforeProfiler(const Call& call) {
  YieldCupti("torch.profiler");
  return call.Run();
}

PyObject* AfterProfiler(const Call& call) {
  PyObject* result = call.Run();
  TakeCuptiBack();
  return result;
}

}  // namespace

void WatchCudaTransfers() {
  HookPrivate(PrivateFunction::kStartCuda, AfterCudaStarts);
  HookPrivate(PrivateFunction::kPrepareProfiler, BeforeProfiler);
  HookPrivate(PrivateFunction::kDisableProfiler, AfterProfiler);
  if (ProfilerIsRunning()) YieldCupti("torch.profiler");
  if (TorchCuda().attr("is_initialized")().cast<bool>()) {
    State().cuda_process = getpid();
    Runtime::Get().NoteGap(Part::kTransfers, "nothing was counted before devguard was imported");
  }
  ChooseSource();
  Runtime::Get().ExpectRaceChecks();
}

void StartLedgerEarly() {
  if (State().cuda_process != 0) return;
  ContainAll(Part::kTransfers, [] {
    if (TorchCuda().attr("is_available")().cast<bool>()) CudaHasStarted();
  });
}

void FollowOptions() {
  Runtime& runtime = Runtime::Get();
  State().timeline_is_due = !DueTimeline().empty();
  runtime.timeline_writer().CloseUnless(runtime.options().timeline);
  // A later window goes into the same file.
  if (!State().timeline_is_due) runtime.timeline_writer().Pause();
  ChooseSourceContained();
  Notify<&Observer::catch_up>();
}

void FollowTimelineSteps() {
  if (State().timeline_is_due != DueTimeline().empty()) return;
  ContainAll(Part::kTimeline, [] {
    // Queued work would otherwise be missing at the start, and have no times at the end.
    if (State().cuda_process == getpid() && !Runtime::Get().simulated()) {
      const InsideGuard inside;
      if (IsCapturingGraph()) return;
      const Uncounted uncounted;
      // A wait for any other GPU would create a context there, which takes memory.
      for (const int gpu : GpusWithContext()) TorchCuda().attr("synchronize")(gpu);
    }
    FollowOptions();
  });
}

void FollowStreamWatch() { ChooseSourceContained(); }

void FollowCaptures(bool is_capturing) {
  State().is_capturing = is_capturing;
  ChooseSourceContained();
}

void BeforeCheckedScope() {
  if (!State().has_checked_scope.exchange(true)) return ChooseSourceContained();
  CatchUpWithLibraries();
}

void CatchUpWithLibraries() {
  if (State().source == Source::kImportSlots) ChooseSourceContained();
}

bool SyncsAreWatched() {
  Runtime& runtime = Runtime::Get();
  return (State().sees_all_calls || runtime.simulated()) && IsCounting(runtime);
}

bool IsProfiling() { return !State().profiler.empty() || !State().lasting_tool.empty(); }

void NoteLibraryBeyondSlots(const std::string& library) {
  if (!State().beyond_slots.empty()) return;
  State().beyond_slots = library;
  ChooseSourceContained();
}

void LibraryHasStartedCuda(const std::string& library) {
  State().beyond_slots = library;
  CudaHasStarted();
}

void YieldCupti(const std::string& profiler) {
  State().has_profiled = true;
  State().profiler = profiler;
  ChooseSourceContained();
}

void TakeCuptiBack() {
  if (std::exchange(State().profiler, "").empty()) return;
  State().refusal.clear();
  ChooseSourceContained();
}

void LeaveCuptiForGood(const std::string& tool) {
  State().lasting_tool = tool;
  ChooseSourceContained();
}

constexpr Observer kLedgerSource = {.on_alarm = CatchUpWithLibraries,
                                    .at_exit = CatchUpWithLibraries};

}  // namespace devguard
