// stale-graph: checks a graph before each replay. Needs the GIL.
//
// A storage's end marks its graphs at once. Other changes have to be looked for. Each replay looks
// at a few things, and all of them are checked at the first replays, after new code has run, and
// otherwise as often as costs next to nothing.
#include "bindings/graphs/changes.h"
#include "bindings/graphs/losses.h"
#include "bindings/graphs/slots.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/step_recording.h"
#include "bindings/repair/operators.h"
#include "bindings/rules/graph_results.h"
#include "guard/base/clock.h"
#include "guard/base/uncounted.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

constexpr uint64_t kReplaysCheckedInFull = 3;
// A full check is due once it costs each replay this little, or this small a share of the time.
constexpr int64_t kScanNsPerReplay = 100;
constexpr int64_t kTimePerScan = 5000;
constexpr size_t kMostSuccessors = 64;  // That are looked up for one finding.
constexpr size_t kMostFindingsPerReplay = 8;

// What now stands where the capture has found a tensor.
struct Successor {
  py::object name = py::str();
  py::object value = py::none();
  bool fits = false;  // It is a tensor that could have been copied into the old one.
};

Successor SuccessorOf(const Graph& graph, const GraphChange& change, py::handle frames) {
  if (change.slot >= 0) {
    const GraphSlot& slot =
        (change.kind == GraphChange::kSetting ? graph.settings : graph.slots)[change.slot];
    const py::object value = ValueIn(slot);
    const bool is_other = value && IsTensor(value.ptr()) && slot.input >= 0 &&
                          PlaceOf(value.ptr()).storage != graph.inputs[slot.input].storage;
    return {slot.key, value ? value : py::none(),
            is_other && torch.api.describe(Unwrap(value.ptr())).elements() == slot.elements};
  }
  if (change.input < 0 || !graph.variables) return {};
  auto [name, value, fits] = graph.variables.attr("successor")(change.input, frames)
                                 .cast<std::tuple<py::object, py::object, bool>>();
  return {std::move(name), std::move(value), fits};
}

// A program that drops a tensor and then makes another of its size tends to get the same block,
// and so works by luck. Keeping the block must not spoil that, so the new tensor gets it now.
bool HandOver(Graph& graph, const GraphChange& change, const Successor& successor) {
  if (!change.is_kept || !successor.fits) return false;
  GraphTable& table = GraphTable::Get();
  void* storage = PlaceOf(successor.value.ptr()).storage;
  const AddressRange range = LocateStorage(storage);
  std::shared_ptr<void> memory;
  {
    const std::lock_guard lock(table.mutex);
    const GraphInput& input = graph.inputs[change.input];
    if (input.loss && range.end - range.begin == input.bytes && table.UsersOf(storage).empty() &&
        torch.api.owns_memory(storage) && table.WasAllocatedAfter(range.begin, *input.loss))
      memory = input.loss->kept;
  }
  if (!memory) return false;
  table.DropKept([&](const GraphInput& input) { return input.loss && input.loss->kept == memory; });
  const Uncounted uncounted;
  ErrorText error;
  if (!torch.api.move_into(Unwrap(successor.value.ptr()), memory.get(), &error))
    throw std::runtime_error(error.text);
  return true;
}

// The expressions that have made a live GPU tensor of this size.
py::set MakersOfSize(int64_t bytes) {
  absl::flat_hash_set<ExpressionId> makers;
  origins->ForEach([&](void* storage, ExpressionId made) {
    if (bytes > 0 && torch.api.describe_storage(storage).bytes == bytes) makers.insert(made);
  });
  py::set spans;
  for (const ExpressionId made : makers) spans.add(SpanOf(made));
  return spans;
}

py::dict FactsOfChange(const Graph& graph, GraphChange& change, const Successor& successor,
                       py::handle frames) {
  const GraphInput* input = change.input >= 0 ? &graph.inputs[change.input] : nullptr;
  const Origin* origin =
      input != nullptr && input->storage != nullptr ? origins->Find(input->storage) : nullptr;
  if (change.kind == GraphChange::kHostValue && origin != nullptr &&
      Steps()[origin->step].kind == Step::kWrite)
    change.line = Steps()[origin->step].caller.expression;
  const GraphSlot* slot =
      change.slot < 0
          ? nullptr
          : &(change.kind == GraphChange::kSetting ? graph.settings : graph.slots)[change.slot];
  const bool has_number = slot != nullptr && change.kind == GraphChange::kSetting;
  return py::dict("kind"_a = change.KindName(), "frames"_a = frames,
                  "made"_a = SpanOf(origin != nullptr ? origin->made : kNowhere),
                  "captured"_a = SpanOf(graph.captured), "changed"_a = SpanOf(change.line),
                  "name"_a = successor.name, "successor"_a = successor.value,
                  "fits"_a = successor.fits,
                  "owner"_a = slot != nullptr ? slot->owner() : py::none(),
                  "before"_a = has_number ? slot->before : py::none(),
                  "makers"_a = MakersOfSize(input != nullptr ? input->bytes : 0),
                  "is_operand"_a = input != nullptr && input->is_operand);
}

// The changes are those of one line.
Graph::Verdict Judge(Graph& graph, std::vector<GraphChange> changes, py::handle frames) {
  // Memory that is kept does no harm by itself, so any other change comes first.
  std::ranges::stable_sort(changes, {}, &GraphChange::is_kept);
  std::optional<std::pair<size_t, Successor>> chosen;
  for (size_t i = 0; i < std::min(changes.size(), kMostSuccessors); ++i) {
    Successor successor;
    TryExplaining([&] { successor = SuccessorOf(graph, changes[i], frames); });
    const bool is_better =
        !chosen || (changes[chosen->first].is_kept && chosen->second.value.is_none() &&
                    !successor.value.is_none());
    if (HandOver(graph, changes[i], successor)) changes[i].is_kept = false;
    if (is_better) chosen.emplace(i, std::move(successor));
  }
  GraphChange& change = changes[chosen->first];
  const Cure cure = FindCure("stale_graph", [&] {
                      return FactsOfChange(graph, change, chosen->second, frames);
                    }).value_or(Cure{});
  const bool is_repaired =
      change.is_kept && changes.size() <= kMostSuccessors &&
      (change.kind == GraphChange::kWorkspace || !cure.Name("is dropped").empty());
  return {
      change.line,
      ExplainStaleGraph(change, changes.size() - 1, graph.captured, Runtime::Get().sites(), cure),
      is_repaired};
}

std::vector<Graph::Verdict> JudgeByLine(Graph& graph, const std::vector<GraphChange>& changes) {
  const InsideGuard inside;
  const py::list frames = UsersFrames();
  std::map<ExpressionId, std::vector<GraphChange>> by_line;
  for (const GraphChange& change : changes) by_line[change.line].push_back(change);
  std::vector<Graph::Verdict> verdicts;
  verdicts.reserve(by_line.size());
  for (auto& [line, own] : by_line) verdicts.push_back(Judge(graph, std::move(own), frames));
  std::ranges::stable_sort(verdicts, {}, &Graph::Verdict::is_repaired);
  verdicts.resize(std::min(verdicts.size(), kMostFindingsPerReplay));
  // A line has one finding, so only the first is put at the replay.
  verdicts.front().site = kNowhere;
  for (Graph::Verdict& verdict : verdicts) {
    if (verdict.site != kNowhere) verdict.explanation.source = StatementText(verdict.site);
  }
  return verdicts;
}

void CheckInFull(Graph& graph) {
  std::vector<GraphChange> changes = FindChanges(graph);
  if (changes.empty() && graph.variables) {
    TryExplaining([&] {
      const InsideGuard inside;
      const int input = graph.variables.attr("find_rebound")(UsersFrames()).cast<int>();
      if (input >= 0)
        changes.push_back({GraphChange::kReplaced, input, -1, graph.inputs[input].use});
    });
  }
  if (std::exchange(graph.judged_changes, changes.size()) != changes.size())
    graph.verdicts = changes.empty() ? std::vector<Graph::Verdict>() : JudgeByLine(graph, changes);
  for (const Graph::Verdict& verdict : std::vector(graph.verdicts)) {
    Incident incident(Rule::kStaleGraph, verdict.site != kNowhere ? verdict.site : graph.replayed);
    incident.Flag(verdict.is_repaired && incident.repair() ? "Kept that memory alive." : "",
                  [&] { return verdict.explanation; });
  }
}

bool IsScanDue(const Graph& graph) {
  const Graph::Scan& last = graph.scan;
  return static_cast<int64_t>(graph.replays - last.replay) * kScanNsPerReplay >= last.cost_ns ||
         QuickClock::NowNs() - last.end_ns >= kTimePerScan * last.cost_ns;
}

bool CheckReplay(PyObject* object) {
  Graph* graph = GraphTable::Get().Find(object);
  if (graph == nullptr || !graph->is_complete) return true;
  return ContainOrRaise(Part::kSilentFaults, [&] {
    const Mode mode = CurrentScope().mode();
    graph->replayed = CurrentCallerWithGil().expression;
    const bool is_new =
        ++graph->replays <= kReplaysCheckedInFull || graph->scan.phase != step_counter.phase();
    const bool looks = mode != Mode::kOff && (is_new || mode == Mode::kStrict);
    if (looks) WatchPoolOf(*graph);
    const bool is_suspect = SampleAtReplay(*graph) || !graph->verdicts.empty();
    if (mode == Mode::kOff || !(looks || is_suspect || IsScanDue(*graph))) return;
    const int64_t begin_ns = QuickClock::NowNs();
    CheckInFull(*graph);
    LookForHeldResults(*graph);
    const int64_t end_ns = QuickClock::NowNs();
    graph->scan = {graph->replays, step_counter.phase(), end_ns, end_ns - begin_ns};
  });
}

void HookGraphMemory() {
  for (const char* name : {"resize_", "resize_as_"})
    HookRequired(TensorBaseType(), name,
                 [](const Call& call) { return AroundResize(call, GuardOperator); });
  HookPrivate(PrivateFunction::kResizeStorage, [](const Call& call) {
    return AroundResize(call, [](const Call& inner) { return inner.Run(); });
  });
  HookPrivate(PrivateFunction::kClearWorkspaces, AroundClearingWorkspaces);
  HookPrivate(PrivateFunction::kEmptyCache, BeforeEmptyingCache);
}

void BindGraphInputs(py::module_& module) {
  // Its position among the graph's inputs, or -1. With a graph of 0, any graph will do.
  module.def("position_in_graph", [](GraphId id, py::handle tensor) {
    void* storage = IsTensor(tensor.ptr()) ? PlaceOf(tensor.ptr()).storage : nullptr;
    const std::lock_guard lock(GraphTable::Get().mutex);
    for (const Graph* graph : GraphTable::Get().UsersOf(storage)) {
      const int position = graph->PositionOf(storage);
      if ((id == 0 || graph->id == id) && graph->inputs[position].kind != GraphInput::kUnrelated)
        return position;
    }
    return -1;
  });
}

}  // namespace

extern constexpr Observer kStaleGraph = {
    .bind = BindGraphInputs, .install = HookGraphMemory, .before_replay = CheckReplay};

}  // namespace devguard
