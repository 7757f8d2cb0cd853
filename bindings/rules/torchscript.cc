// mixed-devices, inside TorchScript.
// A TorchScript call runs many operators and cannot be repeated, so the dispatcher's fallback
// stays on throughout and repairs each operator on the spot.
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/preview.h"
#include "bindings/repair/guarded_writes.h"
#include "bindings/repair/refusal.h"
#include "bindings/repair/ties.h"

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

// The whole call is one incident, which its first refusal explains.
class ScriptPlanner final : public InDispatcherPlanner {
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
  bool ShouldRepair(const RefusedCall& found) noexcept override {
    const py::gil_scoped_acquire locked;
    bool repair = false;
    try {
      Contain(Part::kGuard, [&] {
        if (!incident_) incident_.emplace(found.plan.rule, PyExc_RuntimeError);
        if (!first_) first_ = found;
        incident_->Obstruct(found.plan.obstacle);
        incident_->Obstruct(ViewObstacle(call_, found));
        incident_->Obstruct(SharingObstacle(call_, found));
        incident_->ObstructIfCapturing();
        repair = incident_->repair();
        if (!repair) return;
        incident_->PrepareRepair([&] { return Explanation(); });
        RepairedScripts().add(GraphOf(call_));
        for (const Operand& operand : found.operands) {
          if (!operand.moves() || found.plan.rule != Rule::kMixedDevices) continue;
          LeaveOnHost(operand.tensor.place, operand.written ? StandIn::kCertain : StandIn::kLikely,
                      incident_->stack().expression);
        }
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
  std::optional<RefusedCall> first_;
  std::optional<Error> interruption_;
  int64_t bytes_ = 0;
};

PyObject* GuardScript(const Call& call) {
  ScriptPlanner planner(call);
  py::object was_optimizing;
  if (!RepairedScripts().empty() && !call.positional().empty()) {
    ContainAll(Part::kGuard, [&] {
      if (RepairedScripts().contains(GraphOf(call)))
        was_optimizing = SetScriptOptimizing(py::bool_(false));
    });
  }
  PyObject* result = planner.Finish(RunWith(call, planner));
  if (was_optimizing) {
    const py::error_scope pending;
    ContainAll(Part::kGuard, [&] { SetScriptOptimizing(was_optimizing); });
  }
  if (result != nullptr) Track(call, result);
  return result;
}

void HookScripts() {
  for (const py::object& type : ScriptCallableTypes()) HookRequired(type, "__call__", GuardScript);
}

}  // namespace

extern constexpr Observer kTorchScript = {.install = HookScripts};

}  // namespace devguard
