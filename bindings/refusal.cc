#include "bindings/refusal.h"

#include "absl/strings/str_format.h"
#include "bindings/evidence.h"
#include "bindings/lasting_state.h"
#include "bindings/missing_device.h"
#include "bindings/planners.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

Suspect FindSuspect(const Call& call, const Operand& operand) {
  Suspect suspect;
  suspect.place = operand.tensor.place;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    if (suspect.value.is_none() && place.storage == suspect.place.storage &&
        place.device == operand.device()) {
      suspect.value = py::reinterpret_borrow<py::object>(tensor);
      suspect.position = position;
    }
  });
  return suspect;
}

std::vector<PyObject*> Uploads(const Call& call, const Misplacement& found) {
  absl::flat_hash_map<void*, bool> uploaded;
  for (const Operand& operand : found.operands) {
    uploaded[operand.tensor.place.storage] |= operand.moves() && operand.device().is_cpu();
  }
  std::vector<PyObject*> tensors;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    if (uploaded[PlaceOf(tensor).storage]) tensors.push_back(tensor);
  });
  return tensors;
}

}  // namespace

Explanation Explain(const Call& call, const Misplacement& found, const Stack& stack) {
  if (const std::optional<CallFault> fault = found.fault()) return ExplainFault(stack, *fault);
  const Suspect stray = FindSuspect(call, found.stray());
  const bool has_anchor = found.plan.anchor >= 0;
  const Suspect anchor =
      has_anchor ? FindSuspect(call, found.operands[found.plan.anchor]) : Suspect{};
  const StrayEvidence evidence =
      CollectStrayEvidence(stack, stray, anchor.value, found.stray().destination);
  return ExplainStray({found.op, found.stray(), has_anchor, HistoryOf(stray.place, stack.spot)},
                      evidence);
}

std::string RelocationOutcome(size_t tensors, Device device) {
  return absl::StrFormat("Moved %d lasting tensor%s to %s.", tensors, tensors == 1 ? "" : "s",
                         DeviceName(device));
}

Response Respond(const Call& call, const Misplacement& found, const Error* error) {
  const Rule rule = found.plan.rule;
  Incident incident(rule, error != nullptr ? error->type() : PyExc_RuntimeError);
  const auto explain = [&] { return Explain(call, found, incident.stack()); };
  if (rule == Rule::kMissingDevice) incident.Obstruct(RemappingObstacle());
  incident.Obstruct(found.plan.obstacle);
  if (error != nullptr && call.hook().unrepeatable) incident.Obstruct(Obstacle::kUnrepeatable);
  incident.ObstructIfCapturing();
  const bool uploads = incident.repair() && rule == Rule::kMixedDevices;
  LastingState state(incident.stack(), uploads ? Uploads(call, found) : std::vector<PyObject*>{});
  incident.Obstruct(state.obstacle());

  LastingState::Moved moved;
  const Device destination = found.stray().destination;
  if (incident.repair()) {
    incident.PrepareRepair(explain);
    moved = state.MoveTo(destination, incident.stack().spot);
  }
  const int gpu_count = rule == Rule::kMissingDevice ? GpuCount() : 0;
  PyObject* result = incident.Resolve(
      [&] { return error != nullptr ? error->Restore() : call.Run(); }, explain,
      {[&] { return Checked(RunMoved(call, gpu_count, moved.bytes)); },
       moved.tensors > 0 ? RelocationOutcome(moved.tensors, destination) : found.Outcome(),
       moved.bytes});
  return {result, result != nullptr && incident.repair() && moved.tensors == 0 && !found.fault()};
}

}  // namespace devguard
