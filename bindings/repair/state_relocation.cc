#include "bindings/repair/state_relocation.h"

#include <pybind11/stl.h>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/guarded_writes.h"
#include "bindings/repair/references.h"
#include "guard/base/format.h"

namespace devguard {
namespace {

// A parameter and its optimizer state go together or not at all.
using Group = std::vector<py::handle>;

// If a group cannot move, neither can those that share its storage, so this repeats until none
// drops.
std::vector<Group> Movable(std::vector<Group> groups,
                           absl::FunctionRef<bool(py::handle, size_t sharers)> must_stay) {
  absl::flat_hash_map<void*, absl::flat_hash_set<void*>> sharers;
  const auto stays = [&](py::handle tensor) {
    return must_stay(tensor, sharers[PlaceOf(tensor.ptr()).storage].size());
  };
  do {
    sharers.clear();
    for (const Group& group : groups) {
      for (const py::handle tensor : group)
        sharers[PlaceOf(tensor.ptr()).storage].insert(Unwrap(tensor.ptr()));
    }
  } while (std::erase_if(groups, [&](const Group& group) {
             return std::any_of(group.begin(), group.end(), stays);
           }) > 0);
  return groups;
}

bool HasMemoryOf(const std::vector<PyObject*>& tensors, PyObject* tensor) {
  return absl::c_any_of(
      tensors, [&](PyObject* other) { return PlaceOf(other).storage == PlaceOf(tensor).storage; });
}

template <typename Visit>
void ForEachHostParameter(const Call& call, const Visit& visit) {
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    if (!PyObject_TypeCheck(tensor, torch.parameter)) return;
    if (const Place place = PlaceOf(tensor); place.device.is_cpu() && place.storage != nullptr)
      visit(tensor, place);
  });
}

}  // namespace

StateRelocation::StateRelocation(const Call& call, const Stack& stack,
                                 const std::vector<PyObject*>& strays,
                                 const std::vector<PyObject*>& targets)
    : call_(call), stack_(stack) {
  if (strays.empty()) return;
  temporaries_ = TemporariesOf(call);
  const bool surveyed = TryExplaining([&] {
    const InsideGuard inside;
    py::object survey =
        python.survey_state(ToPython(stack), std::vector<py::handle>(strays.begin(), strays.end()));
    if (survey.attr("drawn_on_host").cast<bool>()) obstacle_ = Obstacle::kDrawnOnHost;
    if (survey.attr("stale").cast<bool>()) obstacle_ = Obstacle::kStaleValue;
    if (survey.attr("left_out").cast<bool>()) obstacle_ = Obstacle::kLeftOutOfOptimizer;
    if (survey.attr("distributed").cast<bool>()) obstacle_ = Obstacle::kDistributed;
    survey_ = std::move(survey);
    if (obstacle_ == Obstacle::kNone) FindSharing(strays, targets);
  });
  if (!surveyed) ForEachHostParameter(call, [&](auto...) { obstacle_ = Obstacle::kUnknownOwner; });
}

StateRelocation::~StateRelocation() {
  for (void* change : {relocation_, separation_}) {
    if (change != nullptr) torch.api.end_relocation(change, /*undo=*/false);
  }
}

void StateRelocation::FindSharing(const std::vector<PyObject*>& strays,
                                  const std::vector<PyObject*>& targets) {
  // The fix makes it a buffer, which Module.to() would part from its other holders.
  for (const py::handle attribute : survey_.attr("attributes").cast<Group>()) {
    if (HasMemoryOf(targets, attribute.ptr()) && IsHeldElsewhere(attribute.ptr()))
      obstacle_ = Obstacle::kSharedState;
  }
  const auto state = survey_.attr("state").cast<Group>();
  absl::flat_hash_map<void*, int> registrations;
  for (const py::handle tensor : state) ++registrations[PlaceOf(tensor.ptr()).storage];
  absl::flat_hash_set<void*> aliased;
  for (PyObject* stray : strays) {
    if (!absl::c_any_of(state, [&](py::handle tensor) { return tensor.ptr() == stray; }))
      aliased.insert(PlaceOf(stray).storage);
  }
  const bool is_in_module = survey_.attr("has_module").cast<bool>();
  // Code that updates a module from outside, as an EMA does, means its aliases to be shared.
  const bool is_updated = !targets.empty() && is_in_module && !survey_.attr("running").cast<bool>();
  for (const py::handle handle : state) {
    PyObject* tensor = handle.ptr();
    const Place place = PlaceOf(tensor);
    if (place.storage == nullptr) continue;
    if (HasSnapshotOfGradient(call_, tensor)) obstacle_ = Obstacle::kSharedHostCopy;
    const StateTensor facts{tensor,
                            OtherUsers(tensor, temporaries_),
                            is_in_module,
                            IsHeldElsewhere(tensor),
                            registrations[place.storage] > 1,
                            aliased.contains(place.storage)};
    SharedState shared = FindHostCopy(facts);
    // What shares it from now on does so in the fixed program too.
    if (shared.obstacle == Obstacle::kNone) OriginFor(place).aliasing.taken_as_host_copy = false;
    if (shared.obstacle == Obstacle::kNone && (!is_updated || facts.is_registered_twice))
      shared = FindSource(facts);
    if (shared.obstacle == Obstacle::kNone) continue;
    shared_[tensor] = shared;
    // It is better to refuse now than at the optimizer's step.
    const bool will_train = shared.obstacle == Obstacle::kSharedHostCopy &&
                            torch.api.describe(Unwrap(tensor)).needs_gradient;
    if (will_train || (!shared.can_separate && HasMemoryOf(targets, tensor)))
      obstacle_ = shared.obstacle;
  }
}

void StateRelocation::Separate() {
  std::vector<PyObject*> tensors;
  std::vector<void*> impls;
  std::vector<Origin> before;
  for (const auto& [tensor, shared] : shared_) {
    if (!shared.can_separate) continue;
    tensors.push_back(tensor);
    impls.push_back(Unwrap(tensor));
    before.push_back(OriginFor(PlaceOf(tensor)));
  }
  if (!impls.empty()) separation_ = torch.api.separate(impls.data(), impls.size());
  for (size_t i = 0; separation_ != nullptr && i < tensors.size(); ++i) {
    before[i].aliasing = {.made_by_library = true, .made_for_parameter = true};
    OriginFor(PlaceOf(tensors[i])) = std::move(before[i]);
    shared_.erase(tensors[i]);
  }
}

bool StateRelocation::IsHeldElsewhere(PyObject* tensor) const {
  const py::int_ id(reinterpret_cast<uintptr_t>(tensor));
  return LastingReferences(call_, tensor) > survey_.attr("references")[id].cast<Py_ssize_t>();
}

// Module.to() changes a parameter in place, but gives a module a new buffer. Changing that in place
// is the same thing only if nobody else holds it.
bool StateRelocation::MustStay(py::handle tensor, size_t sharers) const {
  if (shared_.contains(tensor.ptr()) || !torch.api.can_relocate(Unwrap(tensor.ptr()), sharers))
    return true;
  if (Py_IS_TYPE(tensor.ptr(), torch.parameter)) return false;
  // A subclass may have its own .to().
  return !Py_IS_TYPE(tensor.ptr(), torch.tensor) || IsHeldElsewhere(tensor.ptr());
}

StateRelocation::Moved StateRelocation::MoveTo(Device device) {
  if (!survey_) return {};
  Separate();
  // Whatever replays a watched call, as checkpointing does, must find its state where it was.
  const bool is_watched = torch.api.watchers().any();
  const bool is_inside = is_watched || survey_.attr("in_checkpoint").cast<bool>();
  bool is_checkpointed = survey_.attr("note_checkpointing")(is_inside).cast<bool>() || is_inside;
  // One survey serves all of these tensors, however many calls they go to.
  const auto groups = survey_.attr("groups").cast<std::vector<Group>>();
  for (const Group& group : groups) {
    const Place place = PlaceOf(group.front().ptr());
    if (place.storage == nullptr) continue;
    Origin& origin = OriginFor(place);
    origin.next_survey = 2 * origin.repair_copies + 1;
    origin.checkpointed |= is_inside;
    is_checkpointed |= origin.checkpointed;
  }
  if (is_watched || (is_checkpointed && python.may_recompute())) return {};
  std::vector<py::handle> tensors;
  std::vector<void*> impls;
  std::vector<Origin> origins;
  absl::flat_hash_set<void*> seen;
  Moved moved;
  const auto must_stay = [this](py::handle tensor, size_t sharers) {
    return MustStay(tensor, sharers);
  };
  for (const Group& group : Movable(groups, must_stay)) {
    for (const py::handle tensor : group) {
      void* impl = Unwrap(tensor.ptr());
      if (!seen.insert(impl).second) continue;
      const TensorFacts facts = torch.api.describe(impl);
      const Origin* origin = FindOrigin(facts.place);
      tensors.push_back(tensor);
      impls.push_back(impl);
      origins.push_back(origin == nullptr ? Origin{} : *origin);
      if (seen.insert(facts.place.storage).second) moved.bytes += facts.bytes;
    }
  }
  if (!impls.empty()) relocation_ = torch.api.relocate(impls.data(), impls.size(), device);
  if (relocation_ == nullptr) return {};
  moved.tensors = tensors.size();
  for (size_t i = 0; i < tensors.size(); ++i)
    TrackRelocation(&origins[i], Device{}, tensors[i].ptr(), stack_.expression);
  TryExplaining([&] {
    const InsideGuard inside;
    survey_.attr("settle")(DeviceName(device));
  });
  return moved;
}

void StateRelocation::MarkWhatStays() const {
  if (!survey_) return;
  for (const Group& group : survey_.attr("groups").cast<std::vector<Group>>()) {
    for (const py::handle tensor : group)
      LeaveOnHost(PlaceOf(tensor.ptr()), StandIn::kCertain, stack_.expression);
  }
  for (const auto& [tensor, shared] : shared_)
    GuardWrites(PlaceOf(tensor), shared.obstacle, shared.for_good, stack_.expression);
}

bool StateRelocation::MoveBack() {
  const auto undo = [](void*& change) {
    return change == nullptr ||
           torch.api.end_relocation(std::exchange(change, nullptr), /*undo=*/true);
  };
  return undo(relocation_) && undo(separation_);
}

bool NeedsSurvey(const Call& call) {
  bool needs = false;
  ForEachHostParameter(call, [&](PyObject* parameter, const Place& place) {
    const Origin* origin = FindOrigin(place);
    needs = needs || origin == nullptr || origin->next_survey == 0 ||
            (origin->repair_copies >= origin->next_survey &&
             torch.api.can_relocate(Unwrap(parameter), 1));
  });
  // A target that has a second holder may be a buffer.
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (needs || !IsWritten(call, position) || !DeviceOf(tensor).is_cpu()) return;
    const Origin* origin = FindOrigin(PlaceOf(tensor));
    needs = (origin == nullptr || origin->aliasing.stand_in == StandIn::kNo) &&
            (LastingReferences(call, tensor) > 1 || OtherUsers(tensor, {}) > 0);
  });
  if (needs || !derived_attributes_exist) return needs;
  const bool looked = TryExplaining([&] {
    const InsideGuard inside;
    ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
      needs = needs || (DeviceOf(tensor).is_cpu() && python.is_derived(tensor));
    });
  });
  return needs || !looked;
}

void NoteCopiedParameters(const Call& call) {
  ForEachHostParameter(
      call, [](PyObject* /*parameter*/, const Place& place) { ++OriginFor(place).repair_copies; });
}

}  // namespace devguard
