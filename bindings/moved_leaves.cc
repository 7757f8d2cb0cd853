#include "bindings/moved_leaves.h"

#include "absl/container/flat_hash_set.h"
#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/tensors.h"
#include "bindings/tracking.h"

namespace devguard {
namespace {

// Each look walks the whole graph, so a line that moves a leaf on every step is soon trusted.
constexpr int kLooksPerSpot = 8;
constexpr size_t kMaxSuspects = 256;

// Known by its node's sequence number: a weak reference would make swap_tensors() refuse it.
struct MovedLeaf {
  SpotId spot;
  int64_t version;  // Of the original.
};

struct Suspects {
  absl::flat_hash_map<int64_t, MovedLeaf> by_node;
  absl::flat_hash_map<SpotId, int> looks;
};

Suspects& TheSuspects() {
  static auto* const suspects = new Suspects;
  return *suspects;
}

int64_t NodeNumber(py::handle tensor) {
  return tensor.attr("grad_fn").attr("_sequence_nr")().cast<int64_t>();
}

SpotId MovedAt(py::handle tensor) {
  const Origin* origin = IsTensor(tensor.ptr()) ? FindOrigin(PlaceOf(tensor.ptr())) : nullptr;
  if (origin == nullptr || !origin->moved_leaf) return kNowhere;
  const SpotId spot = origin->made;
  const Inside inside;
  return tensor.attr("is_leaf").cast<bool>() ? kNowhere : spot;
}

Explanation ExplainLeaf(const Incident& incident, LeafSymptom symptom, SpotId spot) {
  return ExplainMovedLeaf(symptom, Runtime::Get().sites().SiteOf(incident.stack().spot),
                          CollectCopyEvidence(spot, kNowhere));
}

void FlagLeaf(LeafSymptom symptom, SpotId spot) {
  Incident incident(Rule::kMovedLeaf, spot);
  incident.Flag("", [&] { return ExplainLeaf(incident, symptom, spot); });
}

PyObject* GuardGradRead(const Call& call) {
  PyObject* result = call.Run();
  if (result != Py_None || Inside::Active()) return result;
  try {
    Contain(Part::kSilentFaults, [&] {
      const SpotId spot = MovedAt(call.self());
      // Libraries look at .grad as a matter of course.
      if (spot != kNowhere && CurrentCallerWithGil().direct)
        FlagLeaf(LeafSymptom::kEmptyGrad, spot);
    });
  } catch (const Interruption& interruption) {
    Py_DECREF(result);
    return interruption.error.Restore();
  }
  return result;
}

// autograd.grad() and backward(inputs=...) can ask for the gradient of a non-leaf.
bool FillsEveryLeaf(const Call& backward) {
  bool has_inputs = false;
  backward.ForEachArgument([&](PyObject* argument, Call::Position position) {
    const bool is_inputs = position.keyword != nullptr
                               ? PyUnicode_CompareWithASCIIString(position.keyword, "inputs") == 0
                               : position.index == 4;
    has_inputs |= is_inputs && PyObject_Length(argument) > 0;
    PyErr_Clear();
  });
  return !has_inputs && !backward.positional().empty();
}

}  // namespace

void WatchMovedLeaf(PyObject* source, PyObject* copy, SpotId spot) {
  Suspects& suspects = TheSuspects();
  const bool first = !std::exchange(leaves_have_moved, true);
  if (suspects.looks[spot] >= kLooksPerSpot || suspects.by_node.size() >= kMaxSuspects) return;
  const Inside inside;
  if (first) {
    HookPointer(reinterpret_cast<void**>(&TensorProperty("grad").get), Hook::kNoArguments, "grad",
                GuardGradRead);
    PythonFunction("leaves", "watch_optimizers")();
  }
  // A tensor from inference mode has no version.
  if (py::handle(copy).attr("grad_fn").is_none() ||
      py::handle(source).attr("is_inference")().cast<bool>())
    return;
  suspects.by_node[NodeNumber(copy)] = {spot, py::handle(source).attr("_version").cast<int64_t>()};
}

void CheckMovedLeaves(const Call& backward) {
  Suspects& suspects = TheSuspects();
  if (suspects.by_node.empty() || !FillsEveryLeaf(backward)) return;
  std::vector<std::pair<LeafSymptom, SpotId>> faults;
  {
    const Inside inside;
    for (const py::handle found :
         PythonFunction("leaves", "moves_in_graph")(py::handle(backward.positional().front()))) {
      const auto [number, accumulator] = found.cast<std::pair<int64_t, py::handle>>();
      const auto known = suspects.by_node.find(number);
      if (known == suspects.by_node.end()) continue;
      const MovedLeaf moved = known->second;
      const py::object original = accumulator.attr("variable");
      // One reference is ours and one libtorch's. A plain tensor may only be there to start a
      // graph.
      if (Py_REFCNT(original.ptr()) <= 2 && PyObject_TypeCheck(original.ptr(), torch.parameter)) {
        faults.emplace_back(LeafSymptom::kOrphaned, moved.spot);
      } else if (original.attr("_version").cast<int64_t>() != moved.version) {
        faults.emplace_back(LeafSymptom::kStale, moved.spot);
      }
    }
  }
  absl::flat_hash_set<SpotId> spots;
  for (const auto& [number, moved] : suspects.by_node) spots.insert(moved.spot);
  for (const SpotId spot : spots) ++suspects.looks[spot];
  for (const auto& fault : faults) suspects.looks[fault.second] = 0;
  absl::erase_if(suspects.by_node, [&](const auto& entry) {
    return suspects.looks[entry.second.spot] >= kLooksPerSpot;
  });
  // A known fault needs no second look until the line runs again.
  for (const auto& fault : faults)
    absl::erase_if(suspects.by_node,
                   [&](const auto& entry) { return entry.second.spot == fault.second; });
  for (const auto& [symptom, spot] : faults) FlagLeaf(symptom, spot);
}

void ExplainRefusedLeaf(py::handle tensor, py::handle error) {
  ContainAll(Part::kSilentFaults, [&] {
    const SpotId spot = MovedAt(tensor);
    if (spot == kNowhere) return;
    PyErr_SetObject(PyExc_ValueError, error.ptr());
    const Error taken = Error::Take();
    Incident incident(Rule::kMovedLeaf, spot, taken.type());
    incident.Obstruct(Obstacle::kNoLeaf);
    incident.Raise(taken,
                   [&] { return ExplainLeaf(incident, LeafSymptom::kRefusedByOptimizer, spot); });
    PyErr_Clear();
  });
}

PyObject* GuardRetainGrad(const Call& call) {
  ContainAll(Part::kSilentFaults, [&] {
    if (MovedAt(call.self()) == kNowhere) return;
    FindOrigin(PlaceOf(call.self()))->moved_leaf = false;
    TheSuspects().by_node.erase(NodeNumber(call.self()));
  });
  return call.Run();
}

}  // namespace devguard
