#include "bindings/guard/incident.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/torch_internals.h"
#include "guard/process/finish.h"
#include "guard/process/node_ranks.h"
#include "guard/process/outputs.h"
#include "guard/process/snapshot.h"
#include "guard/process/worker_channel.h"
#include "guard/process/worker_reports.h"

namespace devguard {

namespace {

PyObject* task_namer = nullptr;
PyObject* finding_listener = nullptr;

// Whether the program catches the error of a fault that has none of its own, or a test asks for it.
bool AwaitsDeviceError(const Stack& stack) {
  const py::object type = python.device_error();
  const Handling handling = FindHandling(stack, type.ptr());
  return handling.at_site || handling.expected;
}

// The innermost frame below the site that is not devguard's own.
std::optional<Site> LibraryFrame(const Stack& stack) {
  for (size_t i = 0; i + 1 < stack.to_site; ++i) {
    auto* code = reinterpret_cast<PyCodeObject*>(stack.frames[i].code());
    const std::string file = Utf8(code->co_filename);
    if (!absl::StrContains(file, "/_devguard/"))
      return Site{file, PyCode_Addr2Line(code, stack.frames[i].offset()), py::str(code->co_name)};
  }
  return std::nullopt;
}

// A program that handles the error may raise it a million times, and must not slow down.
absl::flat_hash_map<std::pair<Rule, ExpressionId>, std::string>& HandledNotes() {
  static auto* const notes = new absl::flat_hash_map<std::pair<Rule, ExpressionId>, std::string>;
  return *notes;
}

}  // namespace

void Incident::Listen(py::handle task_name, py::handle on_finding) {
  task_namer = task_name.inc_ref().ptr();
  finding_listener = on_finding.inc_ref().ptr();
}

Incident::Incident(Rule rule, const Error& error)
    : Incident(rule, error.type(), Stack::Capture(), &error) {}

Incident::Incident(Rule rule, PyObject* error_type, Stack stack, const Error* error)
    : rule_(rule),
      stack_(std::move(stack)),
      expression_(stack_.expression),
      site_(Runtime::Get().sites().expression(stack_.expression).site),
      scope_(CurrentScope()) {
  Judge(error_type, error, stack_.expression);
}

Incident::Incident(Rule rule, ExpressionId expression, PyObject* error_type, Scope scope)
    : rule_(rule),
      stack_(Stack::Capture()),
      expression_(expression),
      site_(Runtime::Get().sites().expression(expression).site),
      scope_(std::move(scope)) {
  Judge(error_type, nullptr, expression);
}

void Incident::Judge(PyObject* error_type, const Error* error, ExpressionId expression) {
  situation_.mode = scope_.mode();
  if (error_type != nullptr) handling_ = FindHandling(stack_, error_type, error);
  situation_.handled = handling_.at_site;
  // Programs find out which devices exist by trying them, often in a pool of workers.
  situation_.handled_further_out =
      handling_.further_out || (rule_ == Rule::kMissingDevice && handling_.ends_job);
  situation_.expected = handling_.expected;
  if (situation_.mode == Mode::kStrict && !situation_.handled) {
    const auto source = [expression] { return StatementText(expression); };
    // A test that asks for the error gets it.
    const auto expected = [&] {
      return error_type != nullptr ? handling_.expected : AwaitsDeviceError(stack_);
    };
    known_ = Runtime::Get().baseline().Covers(rule_, site(), source) && !expected();
    if (known_) situation_.mode = Mode::kMigrate;
  }
  situation_.suppressed =
      Has(scope_.allowed, rule_) || Runtime::Get().options().Suppresses(rule_, site().file);
  decision_ = Decide(situation_);
}

bool Incident::cares_for_obstacles() const {
  return repair() || (situation_.mode == Mode::kMigrate && !situation_.handled &&
                      situation_.obstacle == Obstacle::kNone &&
                      (handling_.expected || !HandledNotes().contains({rule_, stack_.expression})));
}

void Incident::DisregardHandlers() {
  situation_.handled = false;
  situation_.handled_further_out = handling_.ends_job;
  decision_ = Decide(situation_);
}

void Incident::Obstruct(Obstacle obstacle) {
  if (obstacle == Obstacle::kNone) return;
  situation_.obstacle = obstacle;
  decision_ = Decide(situation_);
}

void Incident::ObstructIfCapturing() {
  if (!cares_for_obstacles() || !torch_is_imported) return;
  // In such a fork, even asking about a capture fails.
  if (IsInBadFork()) return Obstruct(Obstacle::kForked);
  if (IsCapturingGraph()) Obstruct(Obstacle::kCapturing);
}

PyObject* Incident::Resolve(absl::FunctionRef<PyObject*()> refusal, Explainer explain,
                            const Repair& repair) {
  if (!this->repair()) {
    PyObject* result = (Unguarded(), refusal());
    return result != nullptr ? result : Raise(Error::Take(), explain);
  }
  PrepareRepair(explain);
  py::object result;
  try {
    result = repair.attempt();
  } catch (py::error_already_set& failure) {
    failure.restore();
    const Error error = Error::Take();
    // Checkpointing ends its recomputation with such an exception, from a saved-tensor hook.
    const bool from_hook = repair.is_operator && LeftTheOperator(error);
    const bool undone = !repair.undo || (*repair.undo)();
    if (IsInterruption(error)) return error.Restore();
    if (from_hook) return Repaired(repair.outcome, repair.bytes), error.Restore();
    Obstruct(undone ? Obstacle::kRetryFailed : Obstacle::kRetryFailedAfterMove);
    return Raise(error, explain);
  }
  Repaired(repair.outcome, repair.bytes);
  return result.release().ptr();
}

bool Incident::is_first() const {
  return decision_.record &&
         !Runtime::Get().findings().Contains(Key(Action::kMigrated), expression_);
}

void Incident::Explain(Explainer explain) {
  explanation_ = explain();
  if (!explanation_->inside && expression_ == stack_.expression)
    explanation_->inside = LibraryFrame(stack_);
  NameCause(rule_, site(), *explanation_);
}

void Incident::PrepareRepair(Explainer explain) {
  if (!explanation_ && is_first()) Explain(explain);
}

bool Incident::Store(Action action, int64_t bytes) {
  if (Timeline* timeline = Runtime::Get().timeline()) {
    timeline->AddMark(action == Action::kMigrated ? "migration" : "finding", RuleName(rule_),
                      Runtime::Get().sites().InternExpression({site_}));
  }
  FindingStore& findings = Runtime::Get().findings();
  if (findings.Repeat(Key(action), bytes, expression_)) return KeepParentInformed(), false;
  if (!explanation_) return false;
  explanation_->known = known_;
  if (task_namer != nullptr) explanation_->task = py::handle(task_namer)().cast<std::string>();
  const size_t known = findings.size();
  if (!findings.Add(Key(action), site(), *explanation_, bytes, expression_)) return false;
  KeepParentInformed();
  if (findings.size() == known && finding_listener == nullptr) return true;  // It is saved at exit.
  const Finding finding{rule_, action, site(), *explanation_, 1, bytes};
  if (finding_listener != nullptr) {
    Notify<&Observer::before_report>();
    py::handle{finding_listener}(ReportOn(finding));
  }
  SaveFinding(finding);
  return true;
}

void Incident::Repaired(const std::string& outcome, int64_t bytes) {
  // The call has taken effect, so a failure from here on must not bring its error back.
  Contain(Part::kGuard, [&] {
    if (std::exchange(checkpoints_lack_rng, false)) python.save_gpu_random_state();
    if (!decision_.record) return;
    if (explanation_)
      explanation_->outcome = absl::StrCat(outcome, " Repeats are counted, not printed.");
    if (Store(Action::kMigrated, bytes)) Warn();
  });
}

void Incident::Warn() {
  if (!explanation_ || known_ || !Runtime::Get().findings().AnnounceCause(explanation_->cause) ||
      !FirstAmongWorkers(explanation_->cause) || !FirstOnNode(explanation_->cause))
    return;
  std::string text = FormatFinding(rule_, site(), *explanation_);
  if (const std::optional<int> rank = DescribeThisProcess().rank)
    absl::StrAppend(&text, "\n  First seen on rank ", *rank, ".");
  const InsideGuard inside;
  try {
    python.warn(Text(text), site().file, site().line);
  } catch (py::error_already_set& raised) {
    if (!raised.matches(PyExc_Warning)) throw;
    raised.restore();
    throw Interruption(Error::Take());
  }
}

void Incident::CountStrictFailure(const std::string& note) {
  if (!scope_.strict) return Runtime::Get().CountStrictFailure(note);
  if (scope_.strict->raised.empty()) scope_.strict->raised.push_back(note);
}

void Incident::Flag(const std::string& outcome, Explainer explain) {
  if (!decision_.record) return;
  if (!outcome.empty()) {
    PrepareRepair(explain);
    return Repaired(outcome, 0);
  }
  const bool strict = situation_.mode == Mode::kStrict;
  const Action action = strict ? Action::kRaised : Action::kObserved;
  if (strict || !Runtime::Get().findings().Contains(Key(action), expression_)) Explain(explain);
  if (Store(action, 0) && situation_.mode == Mode::kMigrate) Warn();
  if (!strict || !explanation_) return;
  const std::string text = FormatFinding(rule_, site(), *explanation_);
  if (!AwaitsDeviceError(stack_)) CountStrictFailure(text);
  py::set_error(python.device_error(), Text(text));
  throw Interruption(Error::Take());
}

void Incident::FailLater(Explainer explain) {
  if (!decision_.record) return;
  const std::string text = Word(explain());
  if (scope_.strict && scope_.strict->unraised.empty()) scope_.strict->unraised = text;
  Record(Action::kRaised);
}

std::string Incident::Word(Explanation explanation) {
  explanation_ = std::move(explanation);
  NameCause(rule_, site(), *explanation_);
  return FormatFinding(rule_, site(), *explanation_);
}

bool Incident::Record(Action action) {
  if (!decision_.record) return false;
  if (situation_.mode == Mode::kStrict && action == Action::kRaised && !handling_.expected)
    CountStrictFailure(FormatFinding(rule_, site(), *explanation_));
  return Store(action, 0);
}

void Incident::AddNote(const Error& error, const std::string& note) const {
  if (handling_.AllowsNote(error, note)) error.AddNote(note);
}

PyObject* Incident::Raise(const Error& error, Explainer explain) {
  if (!decision_.annotate) return error.Restore();
  const std::pair key(rule_, stack_.expression);
  const bool is_fallback = situation_.mode != Mode::kStrict && situation_.handled_further_out;
  const bool is_told =
      !decision_.record ||
      (is_fallback && Runtime::Get().findings().Contains(Key(*decision_.record), expression_));
  if (const auto known = HandledNotes().find(key); is_told && known != HandledNotes().end()) {
    AddNote(error, std::string(known->second));
    if (decision_.record) Store(*decision_.record, 0);
    return error.Restore();
  }

  if (!explanation_) Explain(explain);
  explanation_->outcome = WhyNotMigrated(situation_);
  const std::string note = FormatFinding(rule_, site(), *explanation_);
  AddNote(error, note);
  if (!decision_.record || is_fallback) HandledNotes()[key] = note;
  if (!decision_.record) return error.Restore();
  Store(*decision_.record, 0);
  if (situation_.mode == Mode::kStrict && !handling_.expected) CountStrictFailure(note);
  return error.Restore();
}

}  // namespace devguard
