#include "bindings/torchscript.h"

#include "bindings/planners.h"
#include "bindings/refusal.h"
#include "bindings/tracking.h"

namespace devguard {
namespace {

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
      if (incident_->repair()) incident_->Obstruct(Obstacle::kRetryFailed);
      return OnError([&](const Error& error) {
        return incident_->Raise(error, [&] { return Explanation(); });
      });
    }
    auto owned = py::reinterpret_steal<py::object>(result);
    const auto release = [&] { return owned.release().ptr(); };
    return SlowPath([&] { return incident_->Repaired(first_->Outcome(), bytes_), release(); },
                    release);
  }

 private:
  devguard::Explanation Explanation() const { return Explain(call_, *first_, incident_->stack()); }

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
        if (repair) incident_->PrepareRepair([&] { return Explanation(); });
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
  PyObject* result = planner.Finish(RunWith(call, planner));
  if (result != nullptr) Track(call, result);
  return result;
}

}  // namespace devguard
