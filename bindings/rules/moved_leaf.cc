// moved-leaf: .to() has made a non-leaf of a tensor that was meant to get gradients. The move
// alone is legal, so a finding needs a later symptom. Needs the GIL.
#include "absl/container/flat_hash_set.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/tensors.h"
#include "guard/base/sites.h"
#include "guard/rules/messages.h"

namespace devguard {
namespace {

// Each check walks the whole graph, so outside strict mode a line is no longer checked after this
// many clean passes.
constexpr int kLooksPerExpression = 8;
constexpr size_t kMaxSuspects = 256;

// Known by its node's sequence number: a weak reference would make swap_tensors() refuse it.
struct MovedLeaf {
  ExpressionId expression;
  int64_t version;  // Of the original.
};

struct Suspects {
  absl::flat_hash_map<int64_t, MovedLeaf> by_node;
  absl::flat_hash_map<ExpressionId, int> looks;
};

bool leaves_have_moved = false;

Suspects& TheSuspects() {
  static auto* const suspects = new Suspects;
  return *suspects;
}

bool MayRest() { return CurrentScope().mode() != Mode::kStrict; }

int64_t NodeNumber(py::handle tensor) { return SequenceNumberOf(tensor.attr("grad_fn")); }

ExpressionId MovedAt(py::handle tensor) {
  const Origin* origin = IsTensor(tensor.ptr()) ? FindOrigin(PlaceOf(tensor.ptr())) : nullptr;
  if (origin == nullptr || !origin->moved_leaf) return kNowhere;
  const ExpressionId expression = origin->made;
  const InsideGuard inside;
  return tensor.attr("is_leaf").cast<bool>() ? kNowhere : expression;
}

Explanation ExplainLeaf(const Incident& incident, LeafSymptom symptom, ExpressionId expression) {
  return ExplainMovedLeaf(symptom, Runtime::Get().sites().SiteOf(incident.stack().expression),
                          FindCure("moved_leaf", [&] {
                            return py::dict("move"_a = SpanOf(expression));
                          }).value_or(Cure{}));
}

void FlagLeaf(LeafSymptom symptom, ExpressionId expression) {
  Incident incident(Rule::kMovedLeaf, expression);
  incident.Flag("", [&] { return ExplainLeaf(incident, symptom, expression); });
}

PyObject* GuardGradRead(const Call& call) {
  PyObject* result = call.Run();
  if (result != Py_None || InsideGuard::Active()) return result;
  try {
    Contain(Part::kSilentFaults, [&] {
      const ExpressionId expression = MovedAt(call.self());
      // Libraries look at .grad as a matter of course.
      if (expression != kNowhere && CurrentCallerWithGil().direct)
        FlagLeaf(LeafSymptom::kEmptyGrad, expression);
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

// After a differentiable move of a leaf. Throws.
void WatchMovedLeaf(PyObject* source, PyObject* copy, ExpressionId expression) {
  Suspects& suspects = TheSuspects();
  const bool first = !std::exchange(leaves_have_moved, true);
  if (MayRest() && (suspects.looks[expression] >= kLooksPerExpression ||
                    suspects.by_node.size() >= kMaxSuspects))
    return;
  const InsideGuard inside;
  if (first) {
    HookPointer(reinterpret_cast<void**>(&GradProperties().front()->get), Hook::kNoArguments,
                "grad", GuardGradRead);
    python.explain_refused_leaves();
  }
  // A tensor from inference mode has no version.
  if (py::handle(copy).attr("grad_fn").is_none() ||
      py::handle(source).attr("is_inference")().cast<bool>())
    return;
  suspects.by_node[NodeNumber(copy)] = {expression, VersionOf(source)};
}

void CountLook(Suspects& suspects) {
  absl::flat_hash_set<ExpressionId> expressions;
  for (const auto& [number, moved] : suspects.by_node) expressions.insert(moved.expression);
  for (const ExpressionId expression : expressions) ++suspects.looks[expression];
  absl::erase_if(suspects.by_node, [&](const auto& entry) {
    return suspects.looks[entry.second.expression] >= kLooksPerExpression;
  });
}

// Throws an Interruption in strict mode.
void CheckMovedLeaves(const Call& backward) {
  Suspects& suspects = TheSuspects();
  if (suspects.by_node.empty() || !FillsEveryLeaf(backward)) return;
  std::vector<std::pair<LeafSymptom, ExpressionId>> faults;
  {
    const InsideGuard inside;
    for (const auto& [node, accumulator] : python.moves_in_graph(backward.positional().front())) {
      const auto known = suspects.by_node.find(SequenceNumberOf(node));
      if (known == suspects.by_node.end()) continue;
      const MovedLeaf moved = known->second;
      const py::object original = accumulator.attr("variable");
      // One reference is ours and one libtorch's. A plain tensor may only be there to start a
      // graph.
      if (Py_REFCNT(original.ptr()) <= 2 && PyObject_TypeCheck(original.ptr(), torch.parameter)) {
        faults.emplace_back(LeafSymptom::kOrphaned, moved.expression);
      } else if (VersionOf(original) != moved.version) {
        faults.emplace_back(LeafSymptom::kStale, moved.expression);
      }
    }
  }
  if (MayRest()) CountLook(suspects);
  for (const auto& fault : faults) suspects.looks[fault.second] = 0;
  // A known fault needs no second look until the line runs again.
  for (const auto& fault : faults)
    absl::erase_if(suspects.by_node,
                   [&](const auto& entry) { return entry.second.expression == fault.second; });
  for (const auto& [symptom, expression] : faults) FlagLeaf(symptom, expression);
}

// Adds the hint to an optimizer's refusal of `tensor`, if that is a moved leaf.
void ExplainRefusedLeaf(py::handle tensor, py::handle error) {
  ContainAll(Part::kSilentFaults, [&] {
    const ExpressionId expression = MovedAt(tensor);
    if (expression == kNowhere) return;
    PyErr_SetObject(PyExc_ValueError, error.ptr());
    const Error taken = Error::Take();
    Incident incident(Rule::kMovedLeaf, expression, taken.type());
    incident.Obstruct(Obstacle::kNoLeaf);
    incident.Raise(
        taken, [&] { return ExplainLeaf(incident, LeafSymptom::kRefusedByOptimizer, expression); });
    PyErr_Clear();
  });
}

// Tensor.retain_grad(), which shows that the program knows what it has.
PyObject* GuardRetainGrad(const Call& call) {
  ContainAll(Part::kSilentFaults, [&] {
    if (MovedAt(call.self()) == kNowhere) return;
    FindOrigin(PlaceOf(call.self()))->moved_leaf = false;
    TheSuspects().by_node.erase(NodeNumber(call.self()));
  });
  return call.Run();
}

[[gnu::hot]] void NoteMove(PyObject* source, PyObject* result, const Caller& caller) {
  if (!caller.direct || !torch.api.requires_grad(Unwrap(source)) ||
      !torch.api.describe(Unwrap(source)).trainable_leaf)
    return;
  Origin* origin = FindOrigin(PlaceOf(result));
  if (origin != nullptr && origin->made == caller.expression) origin->moved_leaf = true;
  ContainAll(Part::kSilentFaults, [&] { WatchMovedLeaf(source, result, caller.expression); });
}

[[gnu::hot]] bool LeavesAreSound(const Call& backward) {
  return !leaves_have_moved ||
         ContainOrRaise(Part::kSilentFaults, [&] { CheckMovedLeaves(backward); });
}

}  // namespace

extern constexpr Observer kMovedLeaf = {
    .bind = [](py::module_& module) { module.def("explain_refused_leaf", ExplainRefusedLeaf); },
    .install = [] { HookRequired(TensorBaseType(), "retain_grad", GuardRetainGrad); },
    .on_move = NoteMove,
    .before_backward = LeavesAreSound,
};

}  // namespace devguard
