// One occurrence of a fault, from the policy's decision to the finding. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_INCIDENT_H_
#define DEVGUARD_BINDINGS_GUARD_INCIDENT_H_

#include "absl/functional/function_ref.h"
#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/exception_handlers.h"
#include "bindings/guard/scopes.h"
#include "guard/policy/findings.h"

namespace devguard {

class Incident {
 public:
  using Explainer = absl::FunctionRef<Explanation()>;

  // For an error that the framework has raised, and for one that it is going to.
  Incident(Rule rule, const Error& error);
  Incident(Rule rule, PyObject* error_type, Stack stack = Stack::Capture(),
           const Error* error = nullptr);

  // For a fault that belongs to an earlier expression. Without a type, torch raises nothing.
  Incident(Rule rule, ExpressionId expression, PyObject* error_type = nullptr,
           Scope scope = CurrentScope());

  // `task_name()` names what is running, and `on_finding(report)` gets each new finding.
  static void Listen(py::handle task_name, py::handle on_finding);

  const Stack& stack() const { return stack_; }
  bool handled() const { return situation_.handled; }
  bool repair() const { return decision_.repair; }
  bool raises() const { return situation_.mode == Mode::kStrict; }
  // Whether an obstacle would change anything: the repair, or the reason in the finding.
  bool cares_for_obstacles() const;

  // Whether a repair would be this expression's first.
  bool is_first() const;

  // Whether only a handler of the program's stands in the way of a repair, and taking that back.
  bool is_under_handler() const {
    return (handling_.at_site || handling_.further_out) && !handling_.expected;
  }
  void DisregardHandlers();

  // Rules out a repair, unless the obstacle is kNone.
  void Obstruct(Obstacle obstacle);

  // A copy made while a CUDA graph is being captured would be missing from its replays.
  void ObstructIfCapturing();

  // The whole response: returns what `attempt` does, or else what `refusal` does, with the hint.
  struct Repair {
    absl::FunctionRef<py::object()> attempt;
    std::string outcome;
    const int64_t& bytes;  // Read after the attempt.
    // The attempt is one operator, so any Python that runs in it is a hook or mode of the
    // program's.
    bool is_operator = false;
    // Called if the attempt fails. Returns whether all is as it was before.
    std::optional<absl::FunctionRef<bool()>> undo;
  };
  PyObject* Resolve(absl::FunctionRef<PyObject*()> refusal, Explainer explain,
                    const Repair& repair);

  // The same in steps, for a repair that happens inside a larger call.

  // Call before the repair, while everything is still where the program left it.
  void PrepareRepair(Explainer explain);

  // Counts the repair, and warns if its cause is new.
  void Repaired(const std::string& outcome, int64_t bytes);

  // Raises `error` again, with the hint as a note if the policy wants one. Returns null.
  PyObject* Raise(const Error& error, Explainer explain);

  // For a fault about which torch is silent. `outcome` is empty if nothing was repaired. Throws an
  // Interruption in strict mode.
  void Flag(const std::string& outcome, Explainer explain);

  // In strict mode, where no call is left to raise in. It fails the block or the run.
  void FailLater(Explainer explain);

  // For the rules that have no repair, and decide for themselves when to speak.
  bool is_silenced() const { return situation_.mode == Mode::kOff || situation_.suppressed; }
  // Adds the edits, and returns the finding's text.
  std::string Word(Explanation explanation);
  // Stores what has been worded, unless the program handles the error. Returns whether it is new.
  bool Record(Action action);

 private:
  void Judge(PyObject* error_type, const Error* error, ExpressionId expression);
  void AddNote(const Error& error, const std::string& note) const;
  void Warn();
  void CountStrictFailure(const std::string& note);
  FindingStore::Key Key(Action action) const { return {rule_, action, site_}; }
  const Site& site() const { return Runtime::Get().sites().site(site_); }
  void Explain(Explainer explain);
  bool Store(Action action, int64_t bytes);

  Rule rule_;
  Stack stack_;
  ExpressionId expression_;
  SiteId site_;
  Scope scope_;
  Handling handling_;
  Situation situation_;
  bool known_ = false;
  Decision decision_;
  std::optional<Explanation> explanation_;
};

// Set once a checkpoint has begun with a GPU in use that none of its inputs is on. See
// recomputation.py.
inline bool checkpoints_lack_rng = false;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_INCIDENT_H_
