#include "bindings/repair/guarded_writes.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/repair/read_only_arrays.h"
#include "bindings/repair/references.h"
#include "bindings/repair/source_arrays.h"
#include "bindings/repair/stand_ins.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

Aliasing AliasingOf(PyObject* tensor) {
  const Origin* origin = FindOrigin(PlaceOf(tensor));
  return origin != nullptr ? origin->aliasing : Aliasing{};
}

// The references that running functions have to it as their argument.
Py_ssize_t TimesPassedOn(PyObject* tensor) {
  Py_ssize_t count = 0;
  for (const Frame& frame : Stack::Capture().frames) {
    const py::handle code = frame.code();
    const py::dict locals = Checked(frame.NewLocals());
    const py::tuple names = code.attr("co_varnames");
    for (size_t i = 0; i < code.attr("co_argcount").cast<size_t>(); ++i)
      count += locals.attr("get")(names[i]).ptr() == tensor ? 1 : 0;
  }
  return count;
}

// The references to the tensor that `tensor` is a view of, or to itself. `base` is one of them.
Py_ssize_t HoldersOfBase(const Call& call, const py::object& base) {
  return LastingReferences(call, base.ptr()) - 1;
}

// Whether anything but the tensor's own variable would show a write to it.
bool IsStillShared(const Call& call, PyObject* tensor, const Aliasing& aliasing) {
  if (aliasing.shared_for_good) return true;
  const InsideGuard inside;
  const py::object base = BaseOf(tensor);
  if (OtherUsers(base.ptr(), TemporariesOf(call)) > 0) return true;
  if (aliasing.taken_tensor != Unwrap(base.ptr())) return false;
  const Py_ssize_t holders = HoldersOfBase(call, base);
  return holders > 1 && holders > 1 + TimesPassedOn(base.ptr());
}

// Whether the program can reach the larger tensor or array that this is a part of.
bool IsPartOfMore(const Call& call, PyObject* tensor) {
  const Sharing sharing = torch.api.sharing(Unwrap(tensor));
  if (sharing.is_foreign) return sharing.is_part || IsBatchOfArray(tensor);
  if (!sharing.is_part) return false;
  const size_t others = OtherUsers(tensor, TemporariesOf(call));
  const py::object base = BaseOf(tensor);
  return others > 1 || (others == 1 && (base.ptr() == tensor || HoldersOfBase(call, base) > 0));
}

// Moving a view that has a name keeps the write from the larger tensor, and moving that tensor does
// not. `table[i] += x` has only the second cure.
bool WritesThroughNamedView(const Call& call, PyObject* target) {
  const Sharing sharing = torch.api.sharing(Unwrap(target));
  if (!sharing.is_part && !sharing.is_foreign) return false;
  const InsideGuard inside;
  if (!IsPartOfMore(call, target)) return false;
  if (LastingReferences(call, target) > 0) return true;
  // As in `batch[0] += x`.
  const Frame frame = Frame::Innermost();
  if (frame.address() == nullptr) return false;
  const TensorFacts written = torch.api.describe(Unwrap(target));
  return absl::c_any_of(python.named_tensors(ToPython(frame)), [&](const py::object& named) {
    const TensorFacts facts = torch.api.describe(Unwrap(named.ptr()));
    return facts.place.storage == written.place.storage &&
           facts.extent.begin <= written.extent.begin && written.extent.end <= facts.extent.end &&
           IsPartOfMore(call, named.ptr());
  });
}

Explanation ExplainGuardedWrite(const Stack& stack, ExpressionId repaired) {
  Explanation explanation = EarlierExplanation(Rule::kMixedDevices, repaired, stack);
  const Site& site = Runtime::Get().sites().SiteOf(repaired);
  explanation.message =
      absl::StrFormat("This line writes to memory that the repair at %s has left on the CPU.",
                      FileAndLine(site.file, site.line));
  return explanation;
}

PyObject* RefuseWrite(Rule rule, Obstacle obstacle, ExpressionId cause) {
  py::set_error(python.device_error(),
                Text(absl::StrCat("devguard has refused a write: ", Reason(obstacle), ".")));
  const Error error = Error::Take();
  Incident incident(rule, error);
  incident.Obstruct(obstacle);
  return incident.Raise(error, [&] {
    return rule == Rule::kHostRead ? ExplainWriteToCopy(incident.stack(), cause)
                                   : ExplainGuardedWrite(incident.stack(), cause);
  });
}

// Returns false, with an exception set, if the call must not write to this CPU tensor.
bool CheckWrite(const Call& call, PyObject* tensor) {
  torch.api.note_write(PlaceOf(tensor).storage);
  const Aliasing aliasing = AliasingOf(tensor);
  const ExpressionId copied = WhereCopied(tensor);
  if (aliasing.write_obstacle == Obstacle::kNone && copied == kNowhere) return true;
  const auto allow = [] { return Py_None; };
  const auto judge = [&] {
    if (copied != kNowhere) return RefuseWrite(Rule::kHostRead, Obstacle::kWrittenCopy, copied);
    if (IsStillShared(call, tensor, aliasing))
      return RefuseWrite(Rule::kMixedDevices, aliasing.write_obstacle, aliasing.repaired_at);
    // What shares it from now on does so in the fixed program too.
    Aliasing& known = OriginFor(PlaceOf(tensor)).aliasing;
    known.write_obstacle = Obstacle::kNone;
    known.taken_as_host_copy = false;
    return allow();
  };
  return SlowPath(judge, allow) != nullptr;
}

bool CheckWrites(Call& call) {
  bool allowed = true;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (allowed && IsWritten(call, position) && DeviceOf(tensor).is_cpu())
      allowed = CheckWrite(call, tensor);
  });
  return allowed;
}

[[gnu::noinline]] bool PassWritesToSavedCopies() {
  // Nothing can be copied from pageable memory during a capture.
  bool is_capturing = false;
  const auto ask = [&] {
    is_capturing = TorchCuda().attr("is_initialized")().cast<bool>() && IsCapturingGraph();
  };
  if (!ContainOrRaise(Part::kGuard, ask)) return false;
  ErrorText error{};
  if (is_capturing || torch.api.update_saved_copies(&error)) return true;
  PyErr_Format(PyExc_RuntimeError, "devguard: a write could not reach the backward pass: %s",
               error.text);
  return false;
}

bool has_left_tensors = false;

}  // namespace

std::vector<PyObject*> TargetsOf(const Call& call, const RefusedCall& found) {
  std::vector<PyObject*> targets;
  if (!found.writes_host_memory()) return targets;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const TensorFacts facts = torch.api.describe(Unwrap(tensor));
    if (!facts.place.device.is_cpu() || facts.place.storage == nullptr) return;
    const auto is_written = [&](const Operand& operand) {
      return operand.written && operand.tensor.data == facts.data &&
             operand.tensor.bytes == facts.bytes;
    };
    if (IsWritten(call, position) || absl::c_any_of(found.operands, is_written))
      targets.push_back(tensor);
  });
  return targets;
}

Obstacle ViewObstacle(const Call& call, const RefusedCall& found) {
  // An out= argument that is no input is only there to be filled.
  const bool updates = found.runs_at_target || absl::c_any_of(found.operands, [](const auto& o) {
                         return o.written && !o.is_out;
                       });
  const auto is_named_view = [&](PyObject* target) { return WritesThroughNamedView(call, target); };
  return updates && absl::c_any_of(TargetsOf(call, found), is_named_view) ? Obstacle::kNamedView
                                                                          : Obstacle::kNone;
}

bool HasSnapshotOfGradient(const Call& call, PyObject* tensor) {
  void* gradient = torch.api.autograd_facts(Unwrap(tensor)).gradient;
  const Origin* origin = gradient != nullptr ? FindOrigin(torch.api.place(gradient)) : nullptr;
  if (origin == nullptr || !origin->aliasing.taken_as_host_copy) return false;
  const InsideGuard inside;
  const py::object held = py::getattr(tensor, "grad");
  return OtherUsers(held.ptr(), {}) > 0 || LastingReferences(call, held.ptr()) > 1;
}

Obstacle SharingObstacle(const Call& call, const RefusedCall& found) {
  bool changes_snapshot = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    changes_snapshot |= HasSnapshotOfGradient(call, tensor);
  });
  if (changes_snapshot) return Obstacle::kSharedHostCopy;
  for (PyObject* target : TargetsOf(call, found)) {
    if (WhereCopied(target) != kNowhere) return Obstacle::kWrittenCopy;
    const Aliasing aliasing = AliasingOf(target);
    const Obstacle sharing =
        aliasing.taken_as_host_copy ? Obstacle::kSharedHostCopy : aliasing.write_obstacle;
    if (sharing != Obstacle::kNone && IsStillShared(call, target, aliasing)) return sharing;
  }
  return Obstacle::kNone;
}

bool MayHaveTargetObstacle(const Call& call) {
  bool may = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (may || !DeviceOf(tensor).is_cpu()) return;
    const Aliasing aliasing = AliasingOf(tensor);
    may = aliasing.taken_as_host_copy || aliasing.write_obstacle != Obstacle::kNone ||
          (IsWritten(call, position) && WritesThroughNamedView(call, tensor));
  });
  return may;
}

void LeaveOnHost(const Place& place, StandIn certainty, ExpressionId expression) {
  if (!place.device.is_cpu() || place.storage == nullptr) return;
  has_left_tensors = true;
  SetInterest(kGuardedWrites, Interest::kWrites);
  if (certainty == StandIn::kNo) return;
  MarkAsStandIn(place, certainty);
  if (OriginFor(place).aliasing.taken_as_host_copy)
    GuardWrites(place, Obstacle::kSharedHostCopy, /*for_good=*/false, expression);
}

void GuardWrites(const Place& place, Obstacle obstacle, bool for_good, ExpressionId expression) {
  Aliasing& aliasing = OriginFor(place).aliasing;
  aliasing.write_obstacle = obstacle;
  aliasing.shared_for_good |= for_good;
  aliasing.repaired_at = expression;
  SetInterest(kGuardedWrites, Interest::kWrites);
}

constexpr Observer kGuardedWrites = {
    .install = CalibrateReferences,
    .before_backward =
        [](const Call& /*call*/) { return !has_left_tensors || PassWritesToSavedCopies(); },
    .before_call = CheckWrites,
};

}  // namespace devguard
