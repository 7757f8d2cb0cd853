// Decides when the GPU's memory is watched for races: once the program has a second stream, and in
// the default mode only until its lines have run for a while. Needs the GIL.
#include "absl/container/flat_hash_set.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/race_queue.h"
#include "bindings/guard/tensors.h"
#include "bindings/rules/race_reports.h"
#include "guard/process/outputs.h"
#include "guard/transfers/step_counter.h"

namespace devguard {

extern const Observer kStreamWatch;

namespace {

// Races come from a program's structure, so they show within a few steps of a line's first run.
constexpr uint64_t kOperatorsBeforeRest = 100'000;

struct StreamWatch {
  pid_t process = 0;  // That has made a second stream. Its forked children cannot use CUDA.
  uint32_t phase = 0;
  uint64_t operators_at_phase = 0;
  bool is_resting = false;
};
constinit StreamWatch stream_watch;

void FollowStreams() {
  if (stream_watch.process == 0) return;
  Runtime& runtime = Runtime::Get();
  const Options& options = runtime.options();
  const bool is_strict = options.mode == Mode::kStrict || strict_blocks > 0;
  if (std::exchange(stream_watch.phase, step_counter.phase()) != step_counter.phase() || is_strict)
    stream_watch.operators_at_phase = observed_operators;
  stream_watch.is_resting =
      !has_met_race && observed_operators - stream_watch.operators_at_phase > kOperatorsBeforeRest;
  const bool watches =
      !stream_watch.is_resting && stream_watch.process == getpid() && SyncsAreWatched() &&
      (is_strict || options.mode != Mode::kOff) &&
      !(options.Suppresses(Rule::kStreamRace, "") && options.Suppresses(Rule::kAsyncRace, ""));
  // Only strict mode has to raise in the very call.
  SetInterest(kStreamWatch, watches && is_strict ? Interest::kEveryCall : Interest::kNothing);
  ObserveAccesses(Observing::kForGpuMemory, watches);
  if (watches == runtime.stream_order().is_watching()) return;
  watches ? runtime.stream_order().StartWatching(LocateStorage)
          : runtime.stream_order().StopWatching();
  if (runtime.simulated()) OpenTimeline();
  FollowStreamWatch();
}

// No access has been observed so far. But a result that was made since the latest wait of any kind
// may still be being written, on the only stream that there was.
void AdoptRecentResults() {
  StreamOrder& order = Runtime::Get().stream_order();
  const uint16_t waits = step_counter.waits();
  // A call that has waited may have done so after its last write.
  const ExpressionId waited = Runtime::Get().sites().OuterOf(step_counter.latest_waiter());
  origins->ForEachRecent([&](const RecentResult& result) {
    const AddressRange range = result.waits == waits && result.made != waited
                                   ? LocateStorage(result.storage)
                                   : AddressRange{};
    if (range.begin == range.end) return;
    const int gpu = torch.api.describe_storage(result.storage).gpu;
    const Use made{
        {range.begin, range.end}, true, WorkOfCaller("", Work::kOperator, {result.made}, gpu)};
    order.Touch(range, made, FenceOfStream({gpu}));
  });
}

// The streams that DDP, FSDP and the compiler make for themselves do not count.
constexpr absl::string_view kStreamInterfaces[] = {"/torch/cuda/__init__", "/torch/cuda/streams",
                                                   "/torch/accelerator/"};
constexpr absl::string_view kCollectiveInterfaces[] = {"/distributed_c10d", "/c10d_logger"};

// `was_default` is whether the work so far has gone to the default stream.
void BeginWatch(bool was_default) {
  stream_watch.process = getpid();
  FollowStreams();
  if (was_default && Runtime::Get().stream_order().is_watching()) AdoptRecentResults();
}

// Finding the caller shows whether its line is new.
void WakeIfNew() {
  CurrentCallerWithGil();
  if (!stream_watch.is_resting || stream_watch.phase != step_counter.phase()) FollowStreams();
}

PyObject* AfterNewStream(const Call& call) {
  // A torch.Stream may be the CPU's, for which the driver must not be started.
  if (call.hook().name != absl::string_view("Stream")) StartLedgerEarly();
  PyObject* stream = call.Run();
  bool exists = false;  // As with current_stream().
  call.ForEachArgument([&](PyObject* /*argument*/, Call::Position position) {
    exists |= position.keyword != nullptr &&
              PyUnicode_CompareWithASCIIString(position.keyword, "stream_id") == 0;
  });
  if (stream == nullptr || exists || InsideGuard::Active()) return stream;
  ContainAll(Part::kSilentFaults, [&] {
    if (stream_watch.process != 0) return WakeIfNew();
    if (!ParseDevice(py::handle(stream).attr("device").ptr()).is_cuda() ||
        IsAskedByTorch(kStreamInterfaces))
      return;
    StartLedgerEarly();
    BeginWatch(CurrentStream().handle == 0);
  });
  return stream;
}

PyObject* AfterStreamChange(const Call& call) {
  PyObject* result = call.Run();
  if (result == nullptr) return nullptr;
  ContainAll(Part::kSilentFaults, [] {
    if (stream_watch.process != 0) return WakeIfNew();
    step_counter.OnWait(kNowhere);  // Earlier results may have been made on any stream.
    if (SyncsAreWatched() && !IsAskedByTorch(kStreamInterfaces) && CurrentStream().handle != 0)
      BeginWatch(false);
  });
  return result;
}

// The frame is that of a function of torch.distributed.
bool IsAsynchronous(const Frame& frame) {
  if (const PyObject* flag = frame.Variable("async_op")) return flag == Py_True;
  const std::string name = Utf8(reinterpret_cast<PyCodeObject*>(frame.code())->co_name);
  return name == "isend" || name == "irecv";
}

bool BeforeCollective(const Call& call) {
  ContainAll(Part::kSilentFaults, [&] {
    if (stream_watch.process != 0) return WakeIfNew();
    static auto* const judged = new absl::flat_hash_set<ExpressionId>;
    bool has_gpu = false;
    ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
      has_gpu |= DeviceOf(tensor).is_cuda();
    });
    if (has_gpu && Frame::Innermost().address() != nullptr && IsAsynchronous(Frame::Innermost()) &&
        judged->insert(CallerOfTransfer().expression).second &&
        !IsAskedByTorch(kCollectiveInterfaces))
      BeginWatch(CurrentStream().handle == 0);
  });
  return true;
}

PyObject* BeforeOtherObserver(const Call& call) {
  torch.api.show_all_operators();
  return call.Run();
}

void HookStreams() {
  HookPrivate(PrivateFunction::kStartObserver, BeforeOtherObserver);
  HookPrivate(PrivateFunction::kSetStream, AfterStreamChange);
  HookPrivate(PrivateFunction::kNewStream, AfterNewStream);
  for (Hook* hook :
       HookPrivate(PrivateFunction::kRunCollective, [](const Call& call) { return call.Run(); }))
    hook->before = BeforeCollective;
}

void CatchUpWithRaces(bool leaves_strict_ones) {
  if (races_are_queued) ReportRaces(leaves_strict_ones);
  if (stream_watch.process != 0) ContainAll(Part::kSilentFaults, FollowStreams);
}

}  // namespace

constexpr Observer kStreamWatch = {
    .install = HookStreams,
    .on_alarm = [] { CatchUpWithRaces(true); },
    .catch_up = [] { CatchUpWithRaces(false); },
    .before_call = [](Call& /*call*/) { return RaiseForRaces(); },
    .after_call = [](const Call& /*call*/, PyObject* /*result*/) { return RaiseForRaces(); }};

}  // namespace devguard
