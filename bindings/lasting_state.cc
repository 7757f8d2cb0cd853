#include "bindings/lasting_state.h"

#include <pybind11/stl.h>

#include "absl/container/flat_hash_set.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"

namespace devguard {
namespace {

// A parameter and its optimizer state go together or not at all.
using Group = std::vector<py::handle>;

// A group that stays keeps back those that share memory with it, so this repeats until none drops.
std::vector<Group> Movable(std::vector<Group> groups) {
  absl::flat_hash_map<void*, absl::flat_hash_set<void*>> sharers;
  const auto stays = [&](py::handle tensor) {
    return !torch.api.can_relocate(Unwrap(tensor.ptr()),
                                   sharers[PlaceOf(tensor.ptr()).storage].size());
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

}  // namespace

LastingState::LastingState(const Stack& stack, const std::vector<PyObject*>& strays) {
  if (strays.empty()) return;
  const Inside inside;
  survey_ = PythonFunction("state", "Survey")(
      ToPython(stack), std::vector<py::handle>(strays.begin(), strays.end()));
  if (survey_.attr("left_out").cast<bool>()) obstacle_ = Obstacle::kLeftOutOfOptimizer;
  if (survey_.attr("distributed").cast<bool>()) obstacle_ = Obstacle::kDistributed;
}

LastingState::Moved LastingState::MoveTo(Device device, SpotId spot) {
  if (!survey_) return {};
  std::vector<py::handle> tensors;
  std::vector<void*> impls;
  std::vector<Origin> origins;
  absl::flat_hash_set<void*> seen;
  Moved moved;
  for (const Group& group : Movable(survey_.attr("groups").cast<std::vector<Group>>())) {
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
  ErrorText error{};
  if (impls.empty() || !torch.api.relocate(impls.data(), impls.size(), device, &error)) return {};
  moved.tensors = tensors.size();
  for (size_t i = 0; i < tensors.size(); ++i)
    TrackRelocation(&origins[i], Device{}, tensors[i].ptr(), spot);
  const Inside inside;
  survey_.attr("settle")();
  return moved;
}

}  // namespace devguard
