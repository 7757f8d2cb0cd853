#include "bindings/rules/graph_results.h"

#include "bindings/graphs/changes.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/transfers/step_counter.h"

namespace devguard {

extern const Observer kGraphResults;

namespace {

// A wrong order of replays and reads shows within a few steps of a line's first run.
constexpr uint64_t kPoolOperatorsBeforeRest = 20'000;

struct ResultWatch {
  static ResultWatch& Get() {
    static auto* const watch = new ResultWatch;
    return *watch;
  }

  uint64_t rests_at = 0;
  bool has_hooked_joins = false;
  absl::flat_hash_set<ExpressionId> judged_joins;
  std::atomic<bool> has_spoilt_reads = false;
  std::vector<std::pair<SpoiltRead, Scope>> spoilt_reads;  // Under the table's lock.
};

// The graph whose replays write the tensor, or null.
const Graph* WriterOf(PyObject* tensor) {
  const Place place = PlaceOf(tensor);
  if (place.storage == nullptr || place.empty) return nullptr;
  const int64_t address = LocateStorage(place.storage).begin;
  GraphTable& table = GraphTable::Get();
  const std::lock_guard lock(table.mutex);
  for (const Graph* graph : table.UsersOf(place.storage)) {
    if (graph->inputs[graph->PositionOf(place.storage)].writes) return graph;
  }
  const PoolBlock* block =
      torch.api.owns_memory(place.storage) ? table.pools.BlockAt(address) : nullptr;
  return block != nullptr ? table.WithId(block->graph) : nullptr;
}

// `found` is a HeldResult of objects/graph_results.py, or None.
void ReportHeldResult(py::handle found, ExpressionId captured, ExpressionId replay) {
  if (!found || found.is_none()) return;
  Incident incident(Rule::kStaleGraph, ExpressionAt(found.attr("span"), found.attr("function")));
  incident.Flag("", [&] {
    const auto facts = [&] { return py::dict("held"_a = found); };
    return ExplainHeldResult(captured, replay, Runtime::Get().sites(),
                             FindCure("held_result", facts).value_or(Cure{}));
  });
}

// A comprehension's list has no name while it grows, so it shows only when it is put together.
bool BeforeJoin(const Call& call) {
  if (GraphTable::Get().empty() || call.positional().empty() || InsideGuard::Active()) return true;
  PyObject* parts = call.positional().front();
  if (!PyList_Check(parts) || PyList_GET_SIZE(parts) < 2) return true;
  PyObject* first = PyList_GET_ITEM(parts, PyList_GET_SIZE(parts) - 2);
  PyObject* second = PyList_GET_ITEM(parts, PyList_GET_SIZE(parts) - 1);
  if (!IsTensor(first) || !IsTensor(second) || PlaceOf(first).storage != PlaceOf(second).storage)
    return true;
  return ContainOrRaise(Part::kSilentFaults, [&] {
    const Graph* graph = WriterOf(first);
    const Caller caller = CurrentCallerWithGil();
    if (graph == nullptr || graph->replays < 2 || !caller.direct ||
        torch.api.describe(Unwrap(first)).extent.begin !=
            torch.api.describe(Unwrap(second)).extent.begin ||
        !ResultWatch::Get().judged_joins.insert(caller.expression).second)
      return;
    const ExpressionId captured = graph->captured;
    const ExpressionId replay = graph->replayed;
    py::object found;
    TryExplaining([&] { found = (InsideGuard(), python.collected_result(UsersFrames())); });
    if (found && !found.is_none()) ResultWatch::Get().judged_joins.erase(caller.expression);
    ReportHeldResult(found, captured, replay);
  });
}

void HookJoins() {
  if (std::exchange(ResultWatch::Get().has_hooked_joins, true)) return;
  for (const char* name : {"cat", "concat", "concatenate", "stack", "vstack", "hstack"})
    HookRequired(TorchModule(), name, [](const Call& call) { return call.Run(); }).before =
        BeforeJoin;
}

void SetPoolWatch(bool on) {
  if (pools_are_watched.exchange(on) != on && on) {
    const std::lock_guard lock(GraphTable::Get().mutex);
    GraphTable::Get().pools.Forgive();
  }
  ObserveAccesses(Observing::kForSharedPools, on);
  // Only strict mode has to raise in the very call.
  SetInterest(kGraphResults, on && CurrentScope().mode() == Mode::kStrict ? Interest::kEveryCall
                                                                          : Interest::kNothing);
}

void ReportSpoiltReads(bool may_raise) {
  ResultWatch& watch = ResultWatch::Get();
  if (InsideGuard::Active() || !watch.has_spoilt_reads.exchange(false)) return;
  const auto reads =
      (std::lock_guard(GraphTable::Get().mutex), std::exchange(watch.spoilt_reads, {}));
  for (const auto& entry : reads) {
    const SpoiltRead& spoilt = entry.first;
    Incident incident(Rule::kStaleGraph, spoilt.read.caller.expression, nullptr, entry.second);
    const auto explain = [&] {
      return ExplainSpoiltRead(spoilt, Runtime::Get().sites(),
                               {{StatementText(spoilt.read.caller.expression)}});
    };
    incident.raises() && !(may_raise && &entry == &reads.back()) ? incident.FailLater(explain)
                                                                 : incident.Flag("", explain);
  }
}

void CatchUpWithPools() {
  if (!pools_are_watched) return;
  ContainAll(Part::kSilentFaults, [] {
    ReportSpoiltReads(false);
    const bool may_rest =
        CurrentScope().mode() != Mode::kStrict && observed_operators > ResultWatch::Get().rests_at;
    SetPoolWatch(!may_rest && !GraphTable::Get().empty());
  });
}

bool RaiseForSpoiltReads() {
  return !ResultWatch::Get().has_spoilt_reads ||
         ContainOrRaise(Part::kSilentFaults, [] { ReportSpoiltReads(true); });
}

void BindGraphResults(py::module_& module) {
  module.def("graph_that_writes", [](py::handle tensor) {
    const Graph* graph = IsTensor(tensor.ptr()) ? WriterOf(tensor.ptr()) : nullptr;
    return graph != nullptr ? graph->id : 0;
  });
}

}  // namespace

void WatchPoolOf(const Graph& graph) {
  if ((std::lock_guard(GraphTable::Get().mutex), GraphTable::Get().pools.GraphsIn(graph.pool)) < 2)
    return;
  ResultWatch::Get().rests_at = observed_operators + kPoolOperatorsBeforeRest;
  SetPoolWatch(true);
}

void LookForHeldResults(Graph& graph) {
  HookJoins();
  const ExpressionId captured = graph.captured;
  const ExpressionId replay = graph.replayed;
  py::object found;
  TryExplaining([&] {
    const InsideGuard inside;
    if (!graph.results) graph.results = python.graph_results(graph.id);
    found = graph.results.attr("find_held")(UsersFrames());
  });
  ReportHeldResult(found, captured, replay);
}

void CheckPoolAccesses(const OperatorAccesses& op, const Work& work) {
  if (!pools_are_watched.load(std::memory_order_relaxed)) return;
  GraphTable& table = GraphTable::Get();
  ResultWatch& watch = ResultWatch::Get();
  for (const TensorAccess& tensor : absl::MakeSpan(op.operands, op.count)) {
    // A tensor that only borrows an address may stand for any block that has been there.
    if (!tensor.is_on_gpu || DriverObjects::Get().IsCaptured(tensor.stream.handle) ||
        !torch.api.owns_memory(tensor.storage))
      continue;
    const int64_t address = LocateOperand(tensor).begin;
    const std::lock_guard lock(table.mutex);
    const PoolBlock* block = table.pools.BlockAt(address);
    if (block == nullptr) continue;
    const int64_t begin = address + tensor.offset_bytes;
    const bool is_exact = !tensor.writes && !tensor.is_partial;
    const int64_t bytes = tensor.dense_bytes > 0 ? tensor.dense_bytes : tensor.element_bytes;
    const GraphId other = is_exact ? table.pools.OverwriterOf(*block, {begin, begin + bytes}) : 0;
    // One overwrite gives one finding.
    if (tensor.writes || other != 0) table.pools.OnWrite(address);
    if (other == 0) continue;
    watch.spoilt_reads.emplace_back(SpoiltRead{work, block->made, table.WithId(other)->replayed},
                                    CurrentScope());
    watch.has_spoilt_reads = true;
    step_counter.SetAlarm(0, 0);
  }
}

constexpr Observer kGraphResults = {
    .bind = BindGraphResults,
    .on_alarm = [] { CurrentScope().mode() == Mode::kStrict ? void() : CatchUpWithPools(); },
    .catch_up = CatchUpWithPools,
    .before_call = [](Call& /*call*/) { return RaiseForSpoiltReads(); },
    .after_call = [](const Call& /*call*/, PyObject* /*result*/) { return RaiseForSpoiltReads(); }};

}  // namespace devguard
