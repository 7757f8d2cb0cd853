#include "bindings/graphs/graph_table.h"

#include "bindings/cpython/frames.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"

namespace devguard {

namespace {

// A program that drops a tensor and then makes it anew tends to get the same block again, and so
// works by luck. Only for a line of the user's own, so that this thread may take the GIL.
bool IsMadeAnewAfter(ExpressionId line) {
  const py::gil_scoped_acquire gil;
  const py::error_scope pending;
  static auto* const answers = new absl::flat_hash_map<ExpressionId, bool>;
  if (const auto known = answers->find(line); known != answers->end()) return known->second;
  bool answer = false;
  ContainAll(Part::kSilentFaults, [&] {
    TryExplaining([&] { answer = (InsideGuard(), python.is_made_anew(SpanOf(line))); });
  });
  return (*answers)[line] = answer;
}

}  // namespace

Graph::~Graph() {
  for (const GraphInput& input : inputs) {
    if (input.storage != nullptr) torch.api.unwatch(input.storage);
  }
}

Graph& GraphTable::Add(PyObject* object) {
  // A full GPU has to get kept memory back.
  ObserveAccesses(Observing::kForKeptMemory, true);
  auto graph = std::make_unique<Graph>();
  const std::lock_guard lock(mutex);
  graph->id = ++latest_id_;
  by_id_[graph->id] = graph.get();
  return *(graphs_[object] = std::move(graph));
}

void GraphTable::Remove(PyObject* object) {
  std::unique_lock lock(mutex);
  const auto node = graphs_.extract(object);
  if (node.empty()) return;
  Graph* graph = node.mapped().get();
  by_id_.erase(graph->id);
  pools.Remove(graph->id);
  for (const GraphInput& input : graph->inputs) {
    const auto users = users_.find(input.storage);
    if (users == users_.end()) continue;
    users->second.erase(std::remove(users->second.begin(), users->second.end(), graph),
                        users->second.end());
    if (users->second.empty()) users_.erase(users);
  }
  const bool was_last = graphs_.empty();
  if (was_last) keeps_any_ = false, kept_sizes_.clear(), allocated_at_.clear();
  lock.unlock();
  if (was_last) ObserveAccesses(Observing::kForKeptMemory, false);
}

bool GraphTable::DropKept(absl::FunctionRef<bool(const GraphInput&)> is_unwanted) {
  if (!keeps_any_) return false;
  std::vector<std::shared_ptr<void>> dropped;  // Once the lock is free.
  const std::lock_guard lock(mutex);
  ForEach([&](Graph& graph) {
    for (GraphInput& input : graph.inputs) {
      if (input.loss && input.loss->kept && is_unwanted(input))
        dropped.push_back(std::move(input.loss->kept));
    }
  });
  return !dropped.empty();
}

void GraphTable::NoteAllocation(AddressRange range) {
  if (!keeps_any_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex);
  if (kept_sizes_.contains(range.end - range.begin)) allocated_at_[range.begin] = ++allocations_;
}

bool GraphTable::WasAllocatedAfter(int64_t address, const GraphInput::Loss& loss) const {
  const auto found = allocated_at_.find(address);
  return found != allocated_at_.end() && found->second > loss.allocations;
}

GraphInput& GraphTable::Watch(Graph& graph, GraphInput input) {
  const auto [position, added] = graph.positions.try_emplace(input.storage, graph.inputs.size());
  if (!added) return graph.inputs[position->second];
  input.data = torch.api.data_of(input.storage);
  users_[input.storage].push_back(&graph);
  GraphInput& entry = graph.inputs.emplace_back(std::move(input));
  torch.api.watch(entry.storage);
  torch.api.watch_release(entry.storage, OnRelease);
  return entry;
}

Graph* GraphTable::WithId(GraphId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

absl::Span<Graph* const> GraphTable::UsersOf(void* storage) const {
  const auto found = users_.find(storage);
  return found == users_.end() ? absl::Span<Graph* const>() : found->second;
}

bool GraphTable::IsWrittenByAny(void* storage) const {
  return std::ranges::any_of(UsersOf(storage), [&](const Graph* graph) {
    return graph->inputs[graph->PositionOf(storage)].writes;
  });
}

void GraphTable::ForEach(absl::FunctionRef<void(Graph&)> visit) const {
  for (const auto& [id, graph] : by_id_) visit(*graph);
}

void GraphTable::OnRelease(void* storage, void* memory) try {
  const std::shared_ptr<void> owner(memory, torch.api.drop_memory);
  GraphTable& table = Get();
  if ((std::lock_guard(table.mutex), table.UsersOf(storage).empty())) return;
  const bool is_move = torch.api.is_alive(storage);
  const Caller caller = CurrentCaller();
  const ExpressionId line = caller.expression;
  // A storage that is emptied, as by FSDP, may count on getting the same block again. So may a
  // gradient.
  const bool may_keep = memory != nullptr && CurrentScope().mode() == Mode::kMigrate &&
                        (is_move ? torch.api.describe_storage(storage).bytes > 0
                                 : !caller.direct || !IsMadeAnewAfter(line));
  const std::lock_guard lock(table.mutex);
  for (Graph* graph : table.UsersOf(storage)) {
    GraphInput& input = graph->inputs[graph->PositionOf(storage)];
    if (input.loss) continue;
    input.loss = {is_move, line, table.allocations_};
    // A pool keeps its blocks for as long as any of its graphs lives.
    if (input.kind >= GraphInput::kHostValue ||
        (input.kind != GraphInput::kGradient && input.block &&
         table.pools.GraphsIn(input.block->pool) > 0))
      continue;
    graph->has_loss = true;
    if (!may_keep || input.kind == GraphInput::kGradient) continue;
    input.loss->kept = owner;
    table.kept_sizes_.insert(input.bytes);
    table.keeps_any_ = true;
  }
} catch (const std::exception& failure) {
  Runtime::Get().Fail(Part::kSilentFaults, failure.what());
}

}  // namespace devguard
