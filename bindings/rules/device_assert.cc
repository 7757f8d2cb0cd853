// device-assert: raises before the launch where a bad value is certain, and otherwise explains the
// error that CUDA reports later. Needs the GIL.
#include "guard/rules/device_assert.h"

#include <set>

#include "absl/strings/ascii.h"
#include "bindings/asserts/made_indices.h"
#include "bindings/asserts/opaque_launches.h"
#include "bindings/asserts/uploads.h"
#include "bindings/asserts/value_checks.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/repair/operators.h"
#include "guard/check_kernel/launcher.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

// The note for each error that follows, once the cause has been told. It may be empty.
std::string* cause_of_death = nullptr;
// Observe mode lets the call go on. On the simulator, that call fails at once.
std::string* note_for_this_call = nullptr;

// `running` is null once the call has returned.
Explanation ExplainValue(const BadValue& bad, const Stack* running, py::handle values) {
  // A library may have built the index from the user's. But a position that is too large for an
  // embedding would only match a token by chance.
  const bool is_traced =
      bad.use.caller.through_library && bad.use.type == ElementType::kInt64 &&
      (bad.use.demand.call->kind != CheckedCall::kEmbedding || bad.sighting.value < 0);
  const auto wanted = is_traced ? std::optional<int64_t>(bad.sighting.exact) : std::nullopt;
  const SiteTable& sites = Runtime::Get().sites();
  const ExpressionId site = bad.use.caller.expression;
  return ExplainBadValue(bad.use, bad.sighting, sites, [&](const Facts& facts) {
    const auto with_frames = [&] {
      py::list frames;
      for (size_t i = 0; running != nullptr && i < running->to_site; ++i)
        frames.append(ToPython(running->frames[i]));
      return py::dict("site"_a = SpanOf(site), "library"_a = SpanOf(sites.expression(site).library),
                      "frames"_a = frames, "values"_a = values, "wanted"_a = wanted,
                      **py::cast(facts));
    };
    return FindCure("device_assert", with_frames).value_or(Cure{});
  });
}

// Whether something stands between this call and the kernel, and may change what that gets.
bool MayNotLaunch(const Call& call, const BadValue& bad) {
  const Demand& demand = bad.use.demand;
  const bool wraps =
      demand.call->negatives == CheckedCall::kWrapIfDeterministic && bad.sighting.value < 0 &&
      bad.sighting.value >= static_cast<double>(-demand.size) && UsesDeterministicAlgorithms();
  return torch.api.watchers().recorder || GoesToPython(call) || wraps;
}

// Throws an Interruption to stop the call.
[[gnu::cold]] void RespondToBadValue(const Call& call, const BadValue& bad, PyObject* values) {
  if (InsideGuard::Active() || MayNotLaunch(call, bad)) return;
  const py::object type = python.device_error();
  Incident incident(Rule::kDeviceAssert, type.ptr());
  if (incident.is_silenced()) return;
  Explanation explanation = ExplainValue(bad, &incident.stack(), values);
  if (CurrentScope().mode() == Mode::kObserve) {
    delete std::exchange(note_for_this_call,
                         new std::string(incident.Word(std::move(explanation))));
    incident.Record(Action::kObserved);
    if (!Runtime::Get().simulated()) cause_of_death = std::exchange(note_for_this_call, nullptr);
    return;
  }
  explanation.outcome = "Stopped before the launch, so the GPU is still usable.";
  // Always a RuntimeError, as on a GPU. An IndexError would end a loop over a data set in silence.
  const std::string text = incident.Word(std::move(explanation));
  incident.Record(Action::kRaised);
  py::set_error(type, Text(text));
  throw Interruption(Error::Take());
}

[[gnu::hot]] bool CheckCall(const Call& call) {
  if (!ChecksValues()) return true;
  const Demands demands = DemandsOf(call, CheckedCalls()[call.hook().row]);
  if (demands.empty()) return true;
  recent_work.Note(WorkKind::kOperator, CurrentCallerWithGil().expression,
                   step_counter.clean_syncs());
  return ContainOrRaise(Part::kAsserts, [&] {
    delete std::exchange(note_for_this_call, nullptr);
    for (const DemandedValues& demanded : demands) {
      if (const std::optional<BadValue> bad = CheckValues(call, demanded))
        return RespondToBadValue(call, *bad, demanded.values);
    }
  });
}

[[gnu::hot]] PyObject* GuardIndexMaker(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (result != nullptr && ChecksValues())
    ContainAll(Part::kAsserts, [&] { NoteMadeIndices(call, result); });
  return result;
}

void NoteObservedValue(const Call& call) {
  if (note_for_this_call == nullptr || call.hook().before != CheckCall) return;
  const std::unique_ptr<std::string> note(std::exchange(note_for_this_call, nullptr));
  OnError([&](const Error& error) {
    if (FindHandling(Stack::Capture(), error.type(), &error).AllowsNote(error, *note))
      error.AddNote(*note);
    return error.Restore();
  });
}

std::string LineAt(const Site& site) {
  std::string line;
  TryExplaining([&] {
    const InsideGuard inside;
    if (KindOfFile(site.file) == CodeKind::kUser)
      line = Utf8(py::module_::import("linecache").attr("getline")(Text(site.file), site.line));
  });
  return std::string(absl::StripAsciiWhitespace(line));
}

Explanation ExplainByCandidates(absl::string_view error, const Site& site) {
  std::vector<Candidate> candidates;
  std::set<std::pair<std::string, int>> lines;
  for (const auto& [expression, kind] : recent_work.During(step_counter.clean_syncs())) {
    const Site& line = Runtime::Get().sites().SiteOf(expression);
    if (lines.emplace(line.file, line.line).second && candidates.size() < kMaxCandidates)
      candidates.push_back({line, kind, LineAt(line)});
  }
  std::ranges::sort(candidates, [](const Candidate& a, const Candidate& b) {
    return std::tie(a.kind, a.site) < std::tie(b.kind, b.site);
  });
  Explanation explanation = ExplainDeadContext(error, candidates, lines.size() - candidates.size());
  explanation.source = LineAt(site);
  return explanation;
}

// Records the finding once. `surfaced` is where CUDA has reported the error.
std::string NoteOnDeadContext(absl::string_view error, ExpressionId surfaced) {
  if (cause_of_death != nullptr) return *cause_of_death;
  SiteTable& sites = Runtime::Get().sites();
  const std::optional<BadValue> bad = BadValueSeenOnGpu();
  Incident incident(Rule::kDeviceAssert,
                    bad ? sites.OuterOf(bad->use.caller.expression) : surfaced);
  cause_of_death = new std::string;
  if (incident.is_silenced()) return "";
  Explanation explanation = bad ? ExplainValue(*bad, nullptr, py::none())
                                : ExplainByCandidates(error, sites.SiteOf(surfaced));
  explanation.outcome = "The CUDA context is lost, so the process has to be restarted.";
  *cause_of_death = incident.Word(std::move(explanation));
  incident.Record(CurrentScope().mode() == Mode::kObserve ? Action::kObserved : Action::kRaised);
  return *cause_of_death;
}

bool ContextIsDead() {
  const py::gil_scoped_release unlocked;
  return check_kernel::ContextIsDead();
}

initproc init_cuda_error = nullptr;

// The error can surface in any call, also in those that have no hook, such as .item().
int InitCudaError(PyObject* error, PyObject* arguments, PyObject* keywords) {
  if (init_cuda_error(error, arguments, keywords) != 0) return -1;
  if (PyTuple_GET_SIZE(arguments) != 1 || !PyUnicode_Check(PyTuple_GET_ITEM(arguments, 0)))
    return 0;
  ContainAll(Part::kAsserts, [&] {
    const std::string text = Utf8(PyTuple_GET_ITEM(arguments, 0));
    // It may also be a worker's error that is being unpickled.
    if (FatalErrorIn(text).empty() || !ContextIsDead()) return;
    const std::string note = NoteOnDeadContext(text, CurrentCallerWithGil().expression);
    if (!note.empty()) py::handle(error).attr("add_note")(Text(note));
  });
  return 0;
}

// cuBLAS, Triton and CuPy have errors of their own.
std::string ExplainUncaughtCudaError(const UncaughtError& uncaught) {
  const bool may_be_fatal =
      !FatalErrorIn(uncaught.text).empty() || MayHideFatalError(uncaught.text);
  if (!uncaught.note.empty() || !may_be_fatal || !ContextIsDead()) return "";
  return NoteOnDeadContext(uncaught.text, uncaught.expression);
}

// The program may have caught a library's error, or never have asked the GPU again.
void ReportUntoldAssert() {
  ContainAll(Part::kAsserts, [] {
    if (cause_of_death == nullptr && BadValueSeenOnGpu() && ContextIsDead())
      NoteOnDeadContext("", kNowhere);
  });
}

Hook* HookCheckedCall(py::handle owner, const char* name) {
  const bool reads = absl::string_view(name) == "__getitem__";
  if (!reads && absl::string_view(name) != "__setitem__")
    return HookIfPresent(owner.ptr(), name, GuardOperator);
  PyMappingMethods& slots = *torch.tensor_base->tp_as_mapping;  // kAdvice has hooked these.
  return reads ? &HookPointer(reinterpret_cast<void**>(&slots.mp_subscript), Hook::kOne, name,
                              GuardOperator)
               : &HookPointer(reinterpret_cast<void**>(&slots.mp_ass_subscript), Hook::kSetItem,
                              name, GuardOperator);
}

void HookCheckedCalls() {
  for (const py::object& owner : OperatorNamespaces()) {
    for (const CheckedCall& row : CheckedCalls()) {
      if (Hook* hook = HookCheckedCall(owner, row.name)) {
        hook->before = CheckCall;
        hook->row = static_cast<uint8_t>(&row - CheckedCalls().data());
      }
    }
  }
  HookIndexMakers(GuardIndexMaker);
  WatchOpaqueLaunches();
  // Without this class, the error is explained once it has ended the program.
  if (PyTypeObject* type = CudaErrorType())
    init_cuda_error = std::exchange(type->tp_init, InitCudaError);
}

}  // namespace

extern constexpr Observer kDeviceAssert = {
    .bind =
        [](py::module_& module) { module.def("check_before_each_launch", CheckBeforeEachLaunch); },
    .install = HookCheckedCalls,
    .on_upload = NoteUpload,
    .on_cast_to_index = NoteCastToIndex,
    .on_failure = NoteObservedValue,
    .on_uncaught = ExplainUncaughtCudaError,
    .at_exit = ReportUntoldAssert,
};

}  // namespace devguard
