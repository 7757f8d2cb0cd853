#include "bindings/torchscript.h"

#include "bindings/planners.h"
#include "bindings/refusal.h"
#include "bindings/ties.h"
#include "bindings/tracking.h"

namespace devguard {
namespace {

// An optimized graph computes its own gradients, and knows nothing of a move in its forward pass.
// So the scripts with these graphs, which have needed a repair, run as they were written.
py::set& RepairedScripts() {
  static auto* const graphs = new py::set;
  return *graphs;
}

py::object GraphOf(const Call& call) {
  return py::getattr(call.positional().front(), "graph", py::none());
}

py::object SetOptimizing(const py::object& on) {
  return TorchC().attr("_get_graph_executor_optimize")(on);
}

// The whole call is one incident, which its first refusal explains.
class ScriptPlanner final : public OnTheSpotPlanner {
 public:
  explicit ScriptPlanner(const Call& call) : call_(call) {}

  PyObject* Finish(PyObject* result) {
    if (interruption_) {
      Py_XDECREF(result);
      return interruption_->Restore();
    }
    if (!incident_ || !first_) return result;
    if (result == nullptr) {
      return OnError([&](const Error& error) {
        // A hook of the program's has raised it, as checkpointing's does to end its recomputation.
        if (incident_->repair() && error.passed_through_python()) return error.Restore();
        if (incident_->repair()) incident_->Obstruct(Obstacle::kRetryFailed);
        return incident_->Raise(error, [&] { return Explanation(); });
      });
    }
    auto owned = py::reinterpret_steal<py::object>(result);
    const auto release = [&] { return owned.release().ptr(); };
    if (!UpdateTies()) return nullptr;
    return SlowPath([&] { return incident_->Repaired(first_->Outcome(), bytes_), release(); },
                    release);
  }

 private:
  devguard::Explanation Explanation() const { return Explain(call_, *first_, incident_->stack()); }

  // NOLINTNEXTLINE(bugprone-exception-escape): Contain lets only an Interruption out.
  bool ShouldRepair(const Misplacement& found) noexcept override {
    const py::gil_scoped_acquire locked;
    bool repair = false;
    try {
      Contain(Part::kGuard, [&] {
        if (!incident_) incident_.emplace(found.plan.rule, PyExc_RuntimeError);
        if (!first_) first_ = found;
        incident_->Obstruct(found.plan.obstacle);
        incident_->ObstructIfCapturing();
        repair = incident_->repair();
        if (!repair) return;
        incident_->PrepareRepair([&] { return Explanation(); });
        RepairedScripts().add(GraphOf(call_));
      });
    } catch (const Interruption& interruption) {
      interruption_ = interruption.error;
      return false;
    }
    bytes_ += found.bytes;
    return repair;
  }

  const Call& call_;
  std::optional<Incident> incident_;
  std::optional<Misplacement> first_;
  std::optional<Error> interruption_;
  int64_t bytes_ = 0;
};

}  // namespace

PyObject* GuardScript(const Call& call) {
  ScriptPlanner planner(call);
  py::object was_optimizing;
  if (!RepairedScripts().empty() && !call.positional().empty()) {
    ContainAll(Part::kGuard, [&] {
      if (RepairedScripts().contains(GraphOf(call)))
        was_optimizing = SetOptimizing(py::bool_(false));
    });
  }
  PyObject* result = planner.Finish(RunWith(call, planner));
  if (was_optimizing) {
    const py::error_scope pending;
    ContainAll(Part::kGuard, [&] { SetOptimizing(was_optimizing); });
  }
  if (result != nullptr) Track(call, result);
  return result;
}

}  // namespace devguard
