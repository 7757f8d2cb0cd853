#include "bindings/repair/state_relocation.h"

#include <pybind11/stl.h>

#include <bit>

#include "absl/container/flat_hash_set.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/host_copies.h"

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

// Counts the references to the tensor that only exist because of this call: those in the argument
// tuple or dict, and on the caller's value stack. It may count too few, but never too many.
Py_ssize_t ReferencesOfCall(const Call& call, const Stack& stack, PyObject* tensor) {
  const Hook::Convention convention = call.hook().convention;
  const bool is_packed = convention == Hook::kTuple || convention == Hook::kTupleAndDict;
  int passed = 0;
  int packed = 0;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (argument != tensor) return;
    ++passed;
    packed += is_packed && position.index != Call::Position::kSelf ? 1 : 0;
  });
  return packed +
         (stack.frames.empty() ? 0 : std::min(passed, stack.frames[0].CountOnStack(tensor)));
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
                                 const std::vector<PyObject*>& strays)
    : call_(call), stack_(stack) {
  if (strays.empty()) return;
  const bool surveyed = TryExplaining([&] {
    const InsideGuard inside;
    const py::object survey =
        python.survey_state(ToPython(stack), std::vector<py::handle>(strays.begin(), strays.end()));
    if (survey.attr("stale").cast<bool>()) obstacle_ = Obstacle::kStaleValue;
    if (survey.attr("left_out").cast<bool>()) obstacle_ = Obstacle::kLeftOutOfOptimizer;
    if (survey.attr("distributed").cast<bool>()) obstacle_ = Obstacle::kDistributed;
    survey_ = survey;
  });
  ForEachHostParameter(call, [&](PyObject* parameter, const Place& /*place*/) {
    if (obstacle_ == Obstacle::kNone && HasSharedHostCopy(parameter))
      obstacle_ = Obstacle::kSharedHostCopy;
  });
  if (!surveyed) ForEachHostParameter(call, [&](auto...) { obstacle_ = Obstacle::kUnknownOwner; });
}

StateRelocation::~StateRelocation() {
  if (relocation_ != nullptr) torch.api.end_relocation(relocation_, /*undo=*/false);
}

// Module.to() changes a parameter in place, but gives a module a new buffer. Changing that in place
// is the same thing only if nobody else holds it.
bool StateRelocation::MustStay(py::handle tensor, size_t sharers) const {
  if (!torch.api.can_relocate(Unwrap(tensor.ptr()), sharers)) return true;
  if (Py_IS_TYPE(tensor.ptr(), torch.parameter)) return false;
  if (!Py_IS_TYPE(tensor.ptr(), torch.tensor)) return true;  // A subclass may have its own .to().
  const py::int_ id(reinterpret_cast<uintptr_t>(tensor.ptr()));
  const auto known = survey_.attr("references")[id].cast<Py_ssize_t>();
  return Py_REFCNT(tensor.ptr()) > known + ReferencesOfCall(call_, stack_, tensor.ptr());
}

StateRelocation::Moved StateRelocation::MoveTo(Device device) {
  // Whatever replays a watched call, as checkpointing does, must find its state where it was.
  if (!survey_ || torch.api.watchers().any() || python.may_recompute()) return {};
  std::vector<py::handle> tensors;
  std::vector<void*> impls;
  std::vector<Origin> origins;
  absl::flat_hash_set<void*> seen;
  Moved moved;
  const auto must_stay = [this](py::handle tensor, size_t sharers) {
    return MustStay(tensor, sharers);
  };
  for (const Group& group : Movable(survey_.attr("groups").cast<std::vector<Group>>(), must_stay)) {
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
    survey_.attr("settle")();
  });
  return moved;
}

void StateRelocation::MarkWhatStays() const {
  if (!survey_) return;
  for (const Group& group : survey_.attr("groups").cast<std::vector<Group>>()) {
    for (const py::handle tensor : group) MarkAsStandIn(tensor.ptr());
  }
}

bool StateRelocation::MoveBack() {
  return relocation_ == nullptr ||
         torch.api.end_relocation(std::exchange(relocation_, nullptr), /*undo=*/true);
}

bool NeedsSurvey(const Call& call) {
  bool needs = false;
  ForEachHostParameter(call, [&](PyObject* parameter, const Place& place) {
    const Origin* origin = FindOrigin(place);
    const uint32_t copies = origin != nullptr ? origin->repair_copies : 0;
    needs |= copies == 0 ||
             (std::has_single_bit(copies) && torch.api.can_relocate(Unwrap(parameter), 1));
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
