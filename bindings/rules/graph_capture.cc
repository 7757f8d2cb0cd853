// graph-capture: why a capture has failed, and what has silently stayed out of it. Needs the GIL.
#include "absl/strings/match.h"
#include "bindings/graphs/captures.h"
#include "bindings/graphs/losses.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "bindings/rules/graph_results.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/base/threads.h"
#include "guard/base/uncounted.h"

namespace devguard {

extern const Observer kGraphCapture;

namespace {

constexpr GraphListener kGraphListener = {
    [](const OperatorAccesses& op, const Work& work) {
      CaptureOperator(op, work);
      CheckPoolAccesses(op, work);
    },
    [](AddressRange range, TorchStream stream) {
      GraphTable::Get().NoteAllocation(range);
      CaptureAllocation(range, stream);
    },
    CaptureKernel, [](CaptureRefusal refusal) { NoteCaptureFailure({.refusal = refusal}); },
    [] { return GraphTable::Get().DropKept([](const GraphInput& /*input*/) { return true; }); }};

bool collector_is_held = false;

// Wording a finding makes enough objects to start Python's collector. If that frees an old graph
// during a capture, CUDA fails the capture.
void HoldCollectorWhileCapturing() {
  if (!OpenCaptures().empty()) collector_is_held |= PyGC_Disable() != 0;
}

void FollowOpenCaptures(bool any) {
  if (!any && std::exchange(collector_is_held, false)) PyGC_Enable();
  ObserveAccesses(Observing::kForCapture, any);
  SetInterest(kGraphCapture, any ? Interest::kEveryCall : Interest::kNothing);
  FollowCaptures(any);
}

// The list is empty unless the object is being captured.
std::list<Capture> CloseCapture(PyObject* object) {
  const Graph* graph = GraphTable::Get().Find(object);
  std::list<Capture> closed;
  {
    const std::lock_guard lock(GraphTable::Get().mutex);
    const auto found = std::ranges::find(OpenCaptures(), graph,
                                         [](const Capture& capture) { return &capture.graph; });
    if (found != OpenCaptures().end()) closed.splice(closed.end(), OpenCaptures(), found);
  }
  if (!closed.empty() && OpenCaptures().empty()) FollowOpenCaptures(false);
  return closed;
}

void ForgetGraph(PyObject* object) {
  ContainAll(Part::kSilentFaults, [&] {
    CloseCapture(object);
    GraphTable::Get().Remove(object);
  });
}

// torch.compile manages the memory of its graphs in its own way, and checks their inputs itself.
bool IsWorthWatching() {
  constexpr absl::string_view kInterfaces[] = {"/torch/cuda/graphs", "/torch/accelerator/"};
  const Options& options = Runtime::Get().options();
  return CurrentScope().mode() != Mode::kOff && !IsAskedByTorch(kInterfaces) &&
         !(options.Suppresses(Rule::kStaleGraph, "") &&
           options.Suppresses(Rule::kGraphCapture, ""));
}

void OpenCapture(PyObject* object, py::object draws) {
  GraphTable& table = GraphTable::Get();
  table.Remove(object);
  Graph& graph = table.Add(object);
  graph.captured = CurrentCallerWithGil().expression;
  const py::cpp_function forget([object](py::handle /*reference*/) { ForgetGraph(object); });
  graph.lifeline = Checked(PyWeakref_NewRef(object, forget.ptr()));
  std::list<Capture> opened;
  opened.push_back({.graph = graph,
                    .stream = CurrentStream().handle,
                    .thread = ThisThreadsId(),
                    .draws = std::move(draws)});
  const std::lock_guard lock(table.mutex);
  OpenCaptures().splice(OpenCaptures().end(), opened);
}

// torch sets its generators' state there, on any stream and with no wait. No program is to blame.
PyObject* RunUnobserved(const Call& call) { return Uncounted(), call.Run(); }

PyObject* AroundCaptureBegin(const Call& call) {
  py::object draws;
  ContainAll(Part::kSilentFaults, [&] {
    if (call.positional().empty() || !IsWorthWatching()) return;
    if (graph_listener.exchange(&kGraphListener) == nullptr) WatchGradientSetter();
    // Taking CUPTI may wait for the GPU, so it has to come first.
    FollowOpenCaptures(true);
    draws = (InsideGuard(), python.host_draws());
  });
  PyObject* result = RunUnobserved(call);
  const py::error_scope pending;
  ContainAll(Part::kSilentFaults, [&] {
    if (!draws) return;
    if (result != nullptr) OpenCapture(call.positional().front(), std::move(draws));
    if (OpenCaptures().empty()) FollowOpenCaptures(false);
  });
  return result;
}

Explanation ExplainFault(const CaptureFault& fault, ExpressionId captured, ExpressionId site) {
  const auto facts = [&] {
    return py::dict("span"_a = SpanOf(site), "is_wait"_a = fault.kind == CaptureFault::kRefused &&
                                                           fault.refusal == CaptureRefusal::kWait &&
                                                           !fault.is_other_thread);
  };
  return ExplainCaptureFault(fault, captured, Runtime::Get().sites(),
                             FindCure("graph_capture", facts).value_or(Cure{}));
}

ExpressionId SiteOfFault(const CaptureFault& fault, ExpressionId captured) {
  const ExpressionId own = Runtime::Get().sites().OuterOf(fault.work.caller.expression);
  return own != kNowhere ? own : captured;
}

// Throws an Interruption in strict mode, if it `may_raise`.
void ReportSilentFaults(Capture& capture, bool may_raise) {
  std::vector<CaptureFault> faults;
  {
    const std::lock_guard lock(GraphTable::Get().mutex);
    // Work that CUDA has refused has not run.
    if (!capture.failure) faults.swap(capture.silent_faults);
  }
  const ExpressionId captured = capture.graph.captured;
  for (const CaptureFault& fault : faults) {
    HoldCollectorWhileCapturing();
    const ExpressionId site = SiteOfFault(fault, captured);
    Incident incident(Rule::kGraphCapture, site);
    const auto explain = [&] { return ExplainFault(fault, captured, site); };
    const bool is_last = &fault == &faults.back();
    incident.raises() && !(may_raise && is_last) ? incident.FailLater(explain)
                                                 : incident.Flag("", explain);
  }
}

// Returns the note that the error has got. The error is set afterwards.
std::string RaiseForFault(const Error& error, const CaptureFault& fault, ExpressionId captured) {
  const ExpressionId site = SiteOfFault(fault, captured);
  Incident incident(Rule::kGraphCapture, site, error.type());
  incident.Obstruct(Obstacle::kNoRepair);
  Explanation explanation = ExplainFault(fault, captured, site);
  incident.Raise(error, [&] { return explanation; });
  return incident.handled() || incident.is_silenced()
             ? ""
             : FormatFinding(Rule::kGraphCapture, Runtime::Get().sites().SiteOf(site), explanation);
}

// For the errors that no call of CUDA's has shown.
std::optional<CaptureFault::Kind> KindOfError(absl::string_view text) {
  constexpr std::pair<absl::string_view, CaptureFault::Kind> kWords[] = {
      {"Cannot copy between CPU and CUDA tensors during", CaptureFault::kPageableCopy},
      {"generator not in capture mode", CaptureFault::kGenerator},
      {"cublasCreate", CaptureFault::kLibraryStart},
      {"CUDNN_STATUS_NOT_INITIALIZED", CaptureFault::kLibraryStart},
      {"not permitted when stream is capturing", CaptureFault::kOutsideCall}};
  for (const auto& [words, kind] : kWords) {
    if (absl::StrContains(text, words) &&
        (kind != CaptureFault::kOutsideCall || !IsCapturingGraph()))
      return kind;
  }
  return std::nullopt;
}

void OnFailureInCapture(const Call& call) {
  if (OpenCaptures().empty() || call.hook().interceptor == AroundCaptureBegin) return;
  OnError([](const Error& error) -> PyObject* {
    if (error.has_notes() || !error.Is(PyExc_RuntimeError)) return error.Restore();
    const std::string text = error.Text();
    const std::optional<CaptureFault::Kind> kind = KindOfError(text);
    const auto own = std::ranges::find(OpenCaptures(), ThisThreadsId(), &Capture::thread);
    Capture& capture = own != OpenCaptures().end() ? *own : OpenCaptures().back();
    // torch refuses these two itself, and the capture can go on.
    if (kind && (*kind == CaptureFault::kPageableCopy || *kind == CaptureFault::kGenerator))
      return RaiseForFault(error, {.kind = *kind, .work = {CallerOfTransfer()}},
                           capture.graph.captured),
             nullptr;
    if (kind) NoteCaptureFailure({*kind});
    const auto failure = (std::lock_guard(GraphTable::Get().mutex), capture.failure);
    // Another thread's error may never be seen, so that is left to the capture's own.
    if (!failure || own == OpenCaptures().end() || !capture.note.empty() ||
        (!kind && !absl::StrContains(text, "captur")))
      return error.Restore();
    capture.note = RaiseForFault(error, *failure, capture.graph.captured);
    return nullptr;
  });
}

PyObject* ExplainFailedCapture(const Error& error, const Capture& capture) {
  std::optional<CaptureFault> fault = capture.failure;
  if (!fault && absl::StrContains(error.Text(), "unjoined work")) {
    fault = {CaptureFault::kUnjoined};
    if (capture.side_work.size() == 1) fault->work = capture.side_work.begin()->second;
  }
  if (!fault) return error.Restore();
  if (capture.note.empty()) return RaiseForFault(error, *fault, capture.graph.captured), nullptr;
  // This is the error that the program's author reads first.
  if (FindHandling(Stack::Capture(), error.type(), &error).AllowsNote(error, capture.note))
    error.AddNote(capture.note);
  return error.Restore();
}

void NoteDrawsOutsideTorch(Capture& capture) {
  if (!capture.draws.attr("have_happened")().cast<bool>()) return;
  absl::flat_hash_set<ExpressionId> lines;
  for (const PoolBlock& block : capture.blocks) lines.insert(block.made);
  for (const GraphInput& input : capture.graph.inputs) lines.insert(input.use);
  py::list spans;
  for (const ExpressionId line : lines) spans.append(SpanOf(line));
  const py::object found = capture.draws.attr("find")(SpanOf(capture.graph.captured), spans);
  if (!found.is_none())
    capture.silent_faults.push_back(
        {.kind = CaptureFault::kHostDraw,
         .work = {{ExpressionAt(found[py::int_(0)], found[py::int_(1)])}}});
}

PyObject* AroundCaptureEnd(const Call& call) {
  std::list<Capture> closed;
  PyObject* object = call.positional().empty() ? nullptr : call.positional().front();
  PyObject* result = RunUnobserved(call);
  {
    const py::error_scope pending;
    ContainAll(Part::kSilentFaults, [&] { closed = CloseCapture(object); });
  }
  if (closed.empty()) return result;
  Capture& capture = closed.front();
  if (result == nullptr) {
    OnError([&](const Error& error) { return ExplainFailedCapture(error, capture); });
    const py::error_scope pending;
    closed.clear();
    return ForgetGraph(object), nullptr;
  }
  ContainAll(Part::kSilentFaults, [&] {
    {
      const InsideGuard inside;
      CompleteGraph(capture, PoolOfGraph(object));
      capture.owners = {};
      TryExplaining([&] {
        capture.graph.variables = python.graph_variables(capture.graph.id, UsersFrames());
        NoteDrawsOutsideTorch(capture);
      });
    }
    // An error from here would keep torch from leaving the capture's stream.
    ReportSilentFaults(capture, /*may_raise=*/false);
  });
  return result;
}

PyObject* AroundCaptureStop(const Call& call) {
  PyObject* result = call.Run();
  return result != nullptr ? result : AroundCaptureEnd(Call(call).Finished(nullptr));
}

PyObject* BeforeGraphReset(const Call& call) {
  if (!call.positional().empty()) ForgetGraph(call.positional().front());
  return call.Run();
}

Capture* OwnCapture() {
  const auto own = std::ranges::find(OpenCaptures(), ThisThreadsId(), &Capture::thread);
  return own == OpenCaptures().end() || InsideGuard::Active() ? nullptr : &*own;
}

bool AfterCallInCapture(const Call& call, PyObject* result) {
  Capture* capture = OwnCapture();
  return capture == nullptr || ContainOrRaise(Part::kSilentFaults, [&] {
           capture->owners.NoteRunning();
           if (IsTensor(result) && DeviceOf(result).is_cpu()) {
             bool is_new = true;
             void* storage = PlaceOf(result).storage;
             ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
               is_new &= PlaceOf(tensor).storage != storage;
             });
             if (is_new) capture->new_host_storages.insert(storage);
           }
           ReportSilentFaults(*capture, /*may_raise=*/true);
         });
}

// Without `with`, nothing ends a capture that has failed.
std::string ExplainOpenCapture(const UncaughtError& uncaught) {
  Capture* capture = OpenCaptures().empty() ? nullptr : &OpenCaptures().back();
  if (capture == nullptr || !capture->failure || !uncaught.note.empty()) return "";
  if (!capture->note.empty()) return capture->note;
  const ExpressionId site = SiteOfFault(*capture->failure, capture->graph.captured);
  Incident incident(Rule::kGraphCapture, site);
  if (incident.is_silenced()) return "";
  capture->note = incident.Word(ExplainFault(*capture->failure, capture->graph.captured, site));
  incident.Record(Action::kRaised);
  return capture->note;
}

void HookCaptures() {
  HookPrivate(PrivateFunction::kBeginCapture, AroundCaptureBegin);
  HookPrivate(PrivateFunction::kStopCapture, AroundCaptureStop);
  HookPrivate(PrivateFunction::kEndCapture, AroundCaptureEnd);
  HookPrivate(PrivateFunction::kResetGraph, BeforeGraphReset);
}

}  // namespace

constexpr Observer kGraphCapture = {.install = HookCaptures,
                                    .on_failure = OnFailureInCapture,
                                    .on_uncaught = ExplainOpenCapture,
                                    .after_call = AfterCallInCapture};

}  // namespace devguard
