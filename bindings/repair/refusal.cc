#include "bindings/repair/refusal.h"

#include <mutex>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/preview.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/absent_gpus.h"
#include "bindings/repair/guarded_writes.h"
#include "bindings/repair/source_arrays.h"
#include "bindings/repair/stand_ins.h"
#include "bindings/repair/state_relocation.h"
#include "bindings/repair/ties.h"
#include "guard/abi/locks.h"
#include "guard/base/format.h"

namespace devguard {
namespace {

// The argument that an operand of the operator comes from, or else None.
struct TensorUse {
  PyObject* tensor = Py_None;
  Call::Position position;
};

TensorUse FindUse(const Call& call, const Operand& operand) {
  TensorUse use;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    if (use.tensor == Py_None && place.storage == operand.tensor.place.storage &&
        place.device == operand.device())
      use = {tensor, position};
  });
  return use;
}

// For a CPU tensor with a GPU index, the repair moves the index. But the cause is usually that the
// indexed tensor was never moved.
bool IndexesHost(const RefusedCall& found) {
  return found.plan.anchor >= 0 && found.operands[found.plan.anchor].device().is_cpu() &&
         found.stray().device().is_cuda() && absl::StrContains(found.op, "index");
}

// A bit for each of the call's first tensors that belongs on a GPU, and is not there.
uint64_t FindStrays(const Call& call, const RefusedCall& found) {
  if (found.plan.rule != Rule::kMixedDevices) return 0;
  const Operand* indexed = IndexesHost(found) ? &found.operands[found.plan.anchor] : nullptr;
  uint64_t strays = 0;
  uint64_t bit = 1;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    for (const Operand& operand : found.operands) {
      if (operand.tensor.place.storage == PlaceOf(tensor).storage &&
          operand.device() == DeviceOf(tensor) &&
          (&operand == indexed || (operand.moves() && operand.destination.is_cuda())))
        strays |= bit;
    }
    bit <<= 1;
  });
  return strays;
}

KnownOperands UsesOf(const Call& call, uint64_t strays) {
  KnownOperands uses;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if ((strays & 1) != 0)
      uses.emplace_back(tensor, position).is_written = IsWritten(call, position);
    strays >>= 1;
  });
  return uses;
}

// `devguard fix` weighs its edits by how often each fault occurs.
void CountFault(const Call& call, uint64_t strays, const Stack& stack) {
  if (step_listener != nullptr && strays != 0)
    RecordFault(call.hook().name, UsesOf(call, strays), CallerOf(stack));
}

// The tensor on an array's memory that the call or its statement writes to, or None. A parameter
// does not count: it parts from its array, in the repair as in Module.to().
py::object WrittenArray(const Call& call, const RefusedCall& found, const Stack& stack) {
  py::object written = py::none();
  const auto consider = [&](PyObject* tensor) {
    if (IsTensor(tensor) && DeviceOf(tensor).is_cpu() &&
        !PyObject_TypeCheck(tensor, torch.parameter) && IsOnProgramsArray(tensor))
      written = py::reinterpret_borrow<py::object>(tensor);
  };
  TryExplaining([&] {
    const InsideGuard inside;
    for (PyObject* target : TargetsOf(call, found)) consider(target);
    if (written.is_none() && stack.to_site == 1)
      consider(python.indexed_target(ToPython(stack.frames.front())).ptr());
  });
  return written;
}

// The GPU arguments, if .cpu() on each of them makes the call do what its repair does.
py::list ArgumentsToDownload(const Call& call, PyObject* written) {
  // The CPU would draw other numbers. A batch may not be meant to change its data set.
  bool is_possible = !call.hook().random && !IsBatchOfArray(written);
  size_t on_gpu = 0;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (!DeviceOf(tensor).is_cuda()) return;
    ++on_gpu;
    is_possible &= !IsWritten(call, position);
  });
  py::list positions;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (IsTensor(argument) && DeviceOf(argument).is_cuda()) positions.append(ToPython(position));
  });
  // Any others are inside a list.
  return is_possible && positions.size() == on_gpu ? positions : py::list();
}

// Nothing, unless moving the CPU tensor would take a write away from an array.
std::optional<Explanation> ExplainIfArrayIsWritten(const Call& call, const RefusedCall& found,
                                                   const Stack& stack) {
  if (found.plan.rule != Rule::kMixedDevices || stack.to_site == 0) return std::nullopt;
  const py::object written = WrittenArray(call, found, stack);
  if (written.is_none()) return std::nullopt;
  const auto& operands = found.operands;
  const auto gpu = absl::c_find_if(operands, [](const auto& o) { return o.device().is_cuda(); });
  if (gpu == operands.end()) return std::nullopt;
  const auto own = absl::c_find_if(operands, [&](const Operand& operand) {
    return operand.tensor.place.storage == PlaceOf(written.ptr()).storage;
  });
  // In `table[indices] += x`, the sum is made on a copy of the rows.
  Operand target =
      own != operands.end() ? *own : Operand{torch.api.describe(Unwrap(written.ptr()))};
  target.destination = gpu->device();
  const std::optional<Cure> cure = FindCure("array_write", [&] {
    return py::dict("frames"_a = ToPython(stack), "site"_a = stack.to_site - 1,
                    "target"_a = written, "anchor"_a = py::handle(FindUse(call, *gpu).tensor),
                    "downloads"_a = ArgumentsToDownload(call, written.ptr()));
  });
  if (!cure) return std::nullopt;
  return ExplainStray({found.op, target, true, ProvenanceOf(target.tensor.place, stack.expression)},
                      *cure);
}

std::vector<PyObject*> Uploads(const Call& call, const RefusedCall& found) {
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

// On the GPU, one stream would have put several threads' updates in order.
std::unique_lock<std::recursive_mutex> LockHostWrites() {
  static auto* const mutex = new Turn<std::recursive_mutex>;
  const py::gil_scoped_release unlocked;
  return std::unique_lock<std::recursive_mutex>(*mutex);
}

// Runs the repaired call. This is the only run of it that the program can see.
py::object RunRepaired(const Call& call, bool writes_host_memory, RepairOptions options,
                       int64_t& bytes) {
  Notify<&Observer::before_repair>(call);
  std::unique_lock<std::recursive_mutex> lock;
  if (writes_host_memory) lock = LockHostWrites();
  py::object result = Checked(RunMoved(call, options, bytes));
  if (!UpdateTies()) throw py::error_already_set();
  NoteCopiedParameters(call);
  return result;
}

// After the repair of a call with mixed devices. The fix for a view that is only read moves the
// view, and not the rest of its memory.
void LeaveOperands(const Call& call, bool stray_is_written, ExpressionId expression) {
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (!DeviceOf(tensor).is_cpu()) return;
    StandIn certainty = StandIn::kLikely;
    if (IsWritten(call, position)) {
      NoteWriteToArray(tensor);
      if (stray_is_written) certainty = StandIn::kCertain;
    } else if (torch.api.sharing(Unwrap(tensor)).is_part) {
      certainty = StandIn::kNo;
    }
    LeaveOnHost(PlaceOf(tensor), certainty, expression);
  });
}

// A move to another GPU makes new memory, unless the tensor is there already as far as the program
// knows.
bool WouldHaveCopied(const RefusedCall& found) {
  const Operand& source = found.operands.front();
  const Origin* origin =
      source.kind == Operand::kTensor ? FindOrigin(source.tensor.place) : nullptr;
  return origin == nullptr || origin->absent_gpu != found.stray().device().index;
}

void NoteAbsentGpu(const Call& call, PyObject* result, Device absent) {
  Track(call, result);
  if (IsTensor(result)) MarkAsStandIn(PlaceOf(result), absent);
}

}  // namespace

Explanation Explain(const Call& call, const RefusedCall& found, const Stack& stack) {
  if (const std::optional<CallFault> fault = found.fault()) return ExplainFault(stack, *fault);
  if (auto write = ExplainIfArrayIsWritten(call, found, stack)) return *std::move(write);
  const Operand* anchor = found.plan.anchor >= 0 ? &found.operands[found.plan.anchor] : nullptr;
  const Operand& first = found.stray();
  const TensorUse stray = FindUse(call, first);
  return ExplainMixedCall(stack, {call.hook().name,
                                  {found.op, first, anchor != nullptr},
                                  stray.tensor,
                                  stray.position,
                                  anchor != nullptr ? FindUse(call, *anchor).tensor : Py_None,
                                  UsesOf(call, FindStrays(call, found)),
                                  IndexesHost(found) ? first.device() : first.destination});
}

std::string RelocationOutcome(size_t tensors, Device device) {
  return absl::StrFormat("Moved %s of model or optimizer state to %s.",
                         Plural(static_cast<int64_t>(tensors), "tensor"), DeviceName(device));
}

Response Respond(const Call& call, const RefusedCall& found, const Error* error) {
  const Rule rule = found.plan.rule;
  PyObject* error_type = error != nullptr ? error->type() : PyExc_RuntimeError;
  Incident incident(rule, error_type, Stack::Capture(), error);
  const auto explain = [&] { return Explain(call, found, incident.stack()); };
  const uint64_t strays = FindStrays(call, found);
  CountFault(call, strays, incident.stack());
  const bool remaps = rule == Rule::kMissingDevice;
  if (remaps) incident.Obstruct(RemappingObstacle());
  incident.Obstruct(found.plan.obstacle);
  incident.ObstructIfCapturing();
  const bool uploads = incident.cares_for_obstacles() && rule == Rule::kMixedDevices;
  // Before the survey, whose references would make a temporary look like a variable.
  if (uploads) incident.Obstruct(ViewObstacle(call, found));
  StateRelocation state(call, incident.stack(),
                        uploads ? Uploads(call, found) : std::vector<PyObject*>{},
                        TargetsOf(call, found));
  incident.Obstruct(state.obstacle());
  if (uploads && state.obstacle() == Obstacle::kNone)
    incident.Obstruct(SharingObstacle(call, found));

  StateRelocation::Moved moved;
  const Device destination = found.stray().destination;
  const RepairOptions options{remaps ? GpuCount() : 0, remaps && WouldHaveCopied(found)};
  if (incident.repair()) {
    incident.PrepareRepair(explain);
    moved = state.MoveTo(destination);
  }
  const auto attempt = [&] {
    py::object result = RunRepaired(call, found.writes_host_memory(), options, moved.bytes);
    state.MarkWhatStays();
    if (rule == Rule::kMixedDevices)
      LeaveOperands(call, found.stray().written, incident.stack().expression);
    if (remaps) NoteAbsentGpu(call, result.ptr(), found.stray().device());
    return result;
  };
  const auto undo = [&] { return state.MoveBack(); };
  PyObject* result = incident.Resolve(
      [&] { return error != nullptr ? error->Restore() : call.Run(); }, explain,
      {attempt, moved.tensors > 0 ? RelocationOutcome(moved.tensors, destination) : found.Outcome(),
       moved.bytes, /*is_operator=*/true, undo});
  if (result == nullptr || !incident.repair() || moved.tensors > 0 || found.fault())
    return {result};
  return {result,
          KnownRepair{rule, error_type, found.writes_host_memory(), found.stray().written, strays}};
}

std::optional<PyObject*> RepairAgain(const Call& call, const KnownRepair& known) {
  if (NeedsSurvey(call) || (known.writes_host_memory && MayHaveTargetObstacle(call)))
    return std::nullopt;
  Incident incident(known.rule, known.error_type);
  incident.ObstructIfCapturing();
  if (!incident.repair() || incident.is_first()) return std::nullopt;
  CountFault(call, known.strays, incident.stack());
  int64_t bytes = 0;
  const auto explain = [&] {
    const std::optional<RefusedCall> found = Inspect(call, 0);
    return found ? Explain(call, *found, incident.stack()) : Explanation{};
  };
  const auto attempt = [&] {
    py::object result = RunRepaired(call, known.writes_host_memory, {}, bytes);
    if (known.rule == Rule::kMixedDevices)
      LeaveOperands(call, known.stray_is_written, incident.stack().expression);
    return result;
  };
  return incident.Resolve([&] { return call.Run(); }, explain,
                          {attempt, "", bytes, /*is_operator=*/true});
}

}  // namespace devguard
