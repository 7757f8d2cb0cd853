// async-race on the host: a call touches a buffer that a non_blocking copy may still be using. Most
// programs have such copies, so operators are only observed during a call that is given a buffer.
// Needs the GIL.
#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/race_queue.h"
#include "bindings/guard/tensors.h"
#include "bindings/rules/race_reports.h"
#include "guard/base/threads.h"

namespace devguard {

extern const Observer kAsyncRace;

namespace {

// The threads that are in a call with a buffer. One whose call has failed stays until its next.
absl::flat_hash_set<int>& SuspectThreads() {
  static auto* const threads = new absl::flat_hash_set<int>;
  return *threads;
}

void SetSuspect(bool is_suspect) {
  if (is_suspect) SuspectThreads().insert(ThisThreadsId());
  if (!is_suspect && (SuspectThreads().empty() || SuspectThreads().erase(ThisThreadsId()) == 0))
    return;
  ObserveAccesses(Observing::kForCopies, !SuspectThreads().empty());
}

void UpdateRaceInterest() {
  const unsigned pending = Runtime::Get().stream_order().pending();
  // Only a write can race with an upload.
  SetInterest(kAsyncRace, (pending & StreamOrder::kDownload) != 0 ? Interest::kEveryCall
                          : (pending & StreamOrder::kUpload) != 0 ? Interest::kWrites
                                                                  : Interest::kNothing);
}

Region RegionOfExtent(Extent extent) {
  const Region whole(extent.begin, extent.end);
  return extent.has_holes ? whole.Partly() : whole;
}

// Calls visit(tensor, writes, copy) for each operand on the host that a copy may still be using.
template <typename Visit>
void ForEachBuffer(const Call& call, bool may_write_all, const Visit& visit) {
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (!DeviceOf(tensor).is_cpu()) return;
    const TensorFacts facts = torch.api.describe(Unwrap(tensor));
    const bool writes = may_write_all || IsWritten(call, position);
    if (const auto copy = Runtime::Get().stream_order().FindCopy(
            facts.place.storage, {facts.extent.begin, facts.extent.end}, writes))
      visit(facts, writes, *copy);
  });
}

// TorchScript, vmap and grad run their operators out of sight. Handing them a tensor counts as
// reading it, but whether they write to it is unknown.
bool BeforeHiddenOperators(const Call& call) {
  const StreamOrder& order = Runtime::Get().stream_order();
  if ((order.pending() & StreamOrder::kUpload) == 0 || InsideGuard::Active()) return true;
  ContainAll(Part::kSilentFaults, [&] {
    ForEachBuffer(
        call, true, [](const TensorFacts& /*tensor*/, bool /*writes*/, const Conflict& copy) {
          if (copy.use.writes) return;
          LeaveUnchecked(
              Rule::kAsyncRace, copy.use.work.caller.expression,
              "was still reading a tensor that went into TorchScript, vmap or grad, where "
              "a write to it is not seen");
        });
  });
  return true;
}

// These hooks are installed late, so that a program with no non-blocking copies pays nothing for
// them.
void HookReaders(bool is_download) {
  static bool hooked = false;
  if (is_download) HookValueReaders();
  if (std::exchange(hooked, true)) return;
  const Interceptor run = [](const Call& call) { return call.Run(); };
  for (Hook* hook : HookPrivate(PrivateFunction::kExportTensor, run)) hook->access = Hook::kExports;
  std::vector<Hook*> hiding = HookPrivate(PrivateFunction::kWrapForTransform, run);
  for (const py::object& type : ScriptCallableTypes()) {
    // torch's own tests put a Python function in its place.
    if (Hook* hook = HookIfPresent(type.ptr(), "__call__", run)) hiding.push_back(hook);
  }
  for (Hook* hook : hiding) {
    hook->access = Hook::kExports;
    hook->before = BeforeHiddenOperators;
  }
}

// torch.save(), pickle and their kin take the storage from Python, and read it with no operator.
bool IsSerializing(const Call& call) {
  if (call.hook().name != absl::string_view("untyped_storage")) return false;
  const Stack stack = Stack::Capture();
  return absl::c_any_of(stack.frames, [](const Frame& frame) {
    PyObject* name = reinterpret_cast<PyCodeObject*>(frame.code())->co_name;
    const auto is_name = [&](const char* known) {
      return PyUnicode_CompareWithASCIIString(name, known) == 0;
    };
    return frame.kind() == CodeKind::kFramework &&
           absl::c_any_of(
               std::array{"__reduce_ex__", "__deepcopy__", "share_memory_", "reduce_tensor"},
               is_name);
  });
}

// For a call that hands the data to Python, and runs no operator on it.
void CheckExport(const Call& call, const TensorFacts& tensor, bool writes) {
  const Use use{{tensor.extent.begin, tensor.extent.end},
                writes,
                WorkOfCaller(call.hook().name, Work::kOperator, CurrentCallerWithGil())};
  const py::gil_scoped_release unlocked;
  CheckHostAccess(tensor.place.storage, use, std::nullopt);
}

AsyncCopy::Buffer WatchBuffer(PyObject* tensor) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  if (facts.place.storage == nullptr) return {};
  torch.api.watch(facts.place.storage);
  return {{facts.place.storage, torch.api.unwatch}, RegionOfExtent(facts.extent)};
}

// numpy reads and writes pinned memory without a call of torch.
[[gnu::cold]] void LookForArrays(const TensorCopy& copy) {
  // With no alias yet, the source alone decides, so one look is enough.
  static auto* const looked_at = new absl::flat_hash_set<ExpressionId>;
  if (copy.host.sole_owner && looked_at->contains(copy.caller.expression)) return;
  const InsideGuard inside;
  py::list frames;
  for (const Frame& frame : Stack::Capture().frames) {
    if (frame.kind() == CodeKind::kUser) frames.append(ToPython(frame));
  }
  const auto begin = reinterpret_cast<uintptr_t>(copy.host.data);
  const int line = python.array_use_before_wait(
      frames, begin, begin + copy.host.extent.end - copy.host.extent.begin, copy.download);
  if (line == 0) return static_cast<void>(looked_at->insert(copy.caller.expression));
  LeaveUnchecked(Rule::kAsyncRace, copy.caller.expression,
                 absl::StrCat("shares its buffer with a numpy array, which line ", line,
                              " may use before the copy has ended"));
}

[[gnu::hot]] void WatchIfInFlight(const TensorCopy& copy) {
  const TransferEvent& event = copy.call.event;
  if (copy.call.awaited || event.host != copy.host.data ||
      !Runtime::Get().Works(Part::kSilentFaults))
    return;
  StreamOrder& order = Runtime::Get().stream_order();
  // CUDA has finished with pageable memory when the call returns, but not with the GPU's side.
  const bool pinned = torch.api.is_pinned(copy.host.data);
  const bool must_vouch = MustVouchFor(Rule::kAsyncRace, copy.caller.expression, CurrentScope());
  // A pageable upload is too common to keep for a second stream that may never come.
  if (!pinned && (copy.download || !must_vouch || order.is_watching())) return;
  // An entry for the buffer lets its next upload be known as a reuse.
  if (pinned && FindOrigin(copy.host.place) == nullptr)
    origins->Insert(copy.host.place.storage).lineage.uploaded = !copy.download;

  HookReaders(copy.download);
  order.AddCopy(
      {WorkOfCaller("copy_", Work::kAsyncCopy, copy.caller, copy.gpu.index), copy.download,
       copy.lineage.uploaded, pinned ? WatchBuffer(copy.host_tensor) : AsyncCopy::Buffer{},
       order.is_watching() ? AsyncCopy::Buffer{} : WatchBuffer(copy.gpu_tensor)},
      event.fence, [](void* storage) { return !torch.api.is_alive(storage); });
  UpdateRaceInterest();
  if (pinned && must_vouch) [[unlikely]]
    ContainAll(Part::kSilentFaults, [&] { LookForArrays(copy); });
}

void CheckBuffersOf(const Call& call) {
  bool has_buffer = false;
  const auto note = [&](const TensorFacts& tensor, bool writes, const Conflict& /*copy*/) {
    CatchUpWithLibraries();  // One that has been loaded meanwhile may have waited for the copy.
    const bool exports = call.hook().access == Hook::kExports || IsSerializing(call);
    if (exports) CheckExport(call, tensor, writes);
    has_buffer |= !exports;
  };
  if (IsInterested(kAsyncRace)) ForEachBuffer(call, call.hook().access == Hook::kUnknown, note);
  SetSuspect(has_buffer);
}

bool CheckForRace(Call& call) {
  if (InsideGuard::Active()) return true;
  UpdateRaceInterest();
  return ContainOrRaise(Part::kSilentFaults, [&] { CheckBuffersOf(call); }) && RaiseForRaces();
}

bool AfterSuspectCall(const Call& /*call*/, PyObject* /*result*/) {
  return SuspectThreads().empty() || InsideGuard::Active() ||
         (ContainOrRaise(Part::kSilentFaults, [] { SetSuspect(false); }) && RaiseForRaces());
}

void AwaitHostOperands(const Call& call) {
  if (!IsInterested(kAsyncRace)) return;
  ForEachBuffer(call, true,
                [](const TensorFacts& /*tensor*/, bool /*writes*/, const Conflict& copy) {
                  const py::gil_scoped_release unlocked;
                  const Fence mark = MarkStream(copy.stream);
                  if (AwaitInTime(copy.stream))
                    Runtime::Get().stream_order().Await(TransferEvent::kFence, mark);
                });
}

// The last call may have failed, or another thread may have waited for the copies meanwhile.
void ClearSuspects() {
  if (SuspectThreads().empty() || IsInterested(kAsyncRace)) return;
  SuspectThreads().clear();
  ContainAll(Part::kSilentFaults, [] { ObserveAccesses(Observing::kForCopies, false); });
}

}  // namespace

constexpr Observer kAsyncRace = {.on_copy = WatchIfInFlight,
                                 .on_alarm = ClearSuspects,
                                 .before_repair = AwaitHostOperands,
                                 .before_call = CheckForRace,
                                 .after_call = AfterSuspectCall};

}  // namespace devguard
