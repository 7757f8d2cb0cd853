#include "bindings/graphs/changes.h"

#include <cstring>

#include "bindings/graphs/slots.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/tensors.h"

namespace devguard {
namespace {

// A scheduler changes every group, so this many settings in a row have a learning rate among them.
constexpr size_t kSettingsPerReplay = 5;
constexpr size_t kInputsPerReplay = 4;

// Needs the table's lock, which also keeps a host value from being freed meanwhile.
std::optional<GraphChange> ChangeOfInput(GraphTable& table, Graph& graph, size_t position) {
  GraphInput& input = graph.inputs[position];
  if (input.kind == GraphInput::kUnrelated) return std::nullopt;
  // No hook has seen this move, as when out= has resized it.
  if (!input.loss && torch.api.is_alive(input.storage) &&
      torch.api.data_of(input.storage) != input.data)
    input.loss = {.is_move = true};
  GraphChange change{.input = static_cast<int>(position),
                     .use = input.use,
                     .is_host_memory = input.kind == GraphInput::kHostMemory};
  if (input.kind == GraphInput::kHostValue) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* now = reinterpret_cast<const char*>(input.data + input.offset);
    if (input.loss || std::memcmp(now, input.value.data(), input.value.size()) == 0)
      return std::nullopt;
    return change.kind = GraphChange::kHostValue, change;
  }
  const bool is_in_pool = input.block && table.pools.GraphsIn(input.block->pool) > 0;
  // A captured step finds its gradients in the pool, whatever the parameters have.
  const bool is_lost = input.loss && (!is_in_pool || (input.kind == GraphInput::kGradient &&
                                                      !table.IsWrittenByAny(input.parameter)));
  if (is_lost) {
    change.kind = input.kind == GraphInput::kGradient    ? GraphChange::kGradient
                  : input.kind == GraphInput::kWorkspace ? GraphChange::kWorkspace
                  : input.loss->is_move                  ? GraphChange::kMoved
                                                         : GraphChange::kFreed;
    change.line = input.loss->line;
    change.is_kept = input.loss->kept != nullptr;
    return change;
  }
  if (!is_in_pool || !pools_are_watched || input.block->graph == graph.id) return std::nullopt;
  const GraphId other = table.pools.OverwriterOf(*input.block, input.block->range);
  if (other == 0 || other == graph.id) return std::nullopt;
  change.kind = GraphChange::kOverwritten;
  change.line = table.WithId(other)->replayed;
  return change;
}

// The storages of a complete graph's inputs stay as they are, so they need no lock.
bool SlotHasChanged(const Graph& graph, GraphSlot& slot) {
  if (slot.input < 0) return HasChanged(slot, nullptr);
  const GraphInput& input = graph.inputs[slot.input];
  if (slot.kind == GraphSlot::kNote || input.kind == GraphInput::kUnrelated ||
      !HasChanged(slot, input.storage))
    return false;
  if (slot.kind != GraphSlot::kAttribute) return true;
  bool is_read = input.kind == GraphInput::kHostValue;
  TryExplaining(
      [&] { is_read |= (InsideGuard(), python.reads_attribute(SpanOf(input.use), slot.key)); });
  slot.kind = is_read ? GraphSlot::kState : GraphSlot::kNote;
  return is_read;
}

bool AnyInTurn(size_t size, size_t count, uint64_t turn, absl::FunctionRef<bool(size_t)> test) {
  for (size_t i = 0; i < std::min(size, count); ++i) {
    if (test((turn * count + i) % size)) return true;
  }
  return false;
}

}  // namespace

bool SampleAtReplay(Graph& graph) {
  GraphTable& table = GraphTable::Get();
  const uint64_t turn = graph.replays;
  {
    const std::lock_guard lock(table.mutex);
    table.pools.OnReplay(graph.id);
    if (std::exchange(graph.has_loss, false) ||
        AnyInTurn(graph.inputs.size(), kInputsPerReplay, turn,
                  [&](size_t i) { return ChangeOfInput(table, graph, i).has_value(); }))
      return true;
  }
  return AnyInTurn(graph.settings.size(), kSettingsPerReplay, turn,
                   [&](size_t i) { return HasChanged(graph.settings[i], nullptr); }) ||
         AnyInTurn(graph.slots.size(), 1, turn,
                   [&](size_t i) { return SlotHasChanged(graph, graph.slots[i]); });
}

std::vector<GraphChange> FindChanges(Graph& graph) {
  GraphTable& table = GraphTable::Get();
  std::vector<GraphChange> changes;
  absl::flat_hash_map<int, size_t> by_input;
  {
    const std::lock_guard lock(table.mutex);
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      if (const auto change = ChangeOfInput(table, graph, i))
        by_input[change->input] = changes.size(), changes.push_back(*change);
    }
  }
  for (size_t i = 0; i < graph.slots.size(); ++i) {
    GraphSlot& slot = graph.slots[i];
    if (const auto known = by_input.find(slot.input); known != by_input.end()) {
      changes[known->second].slot = static_cast<int>(i);
    } else if (SlotHasChanged(graph, slot)) {
      changes.push_back({GraphChange::kReplaced, slot.input, static_cast<int>(i),
                         slot.input >= 0 ? graph.inputs[slot.input].use : kNowhere});
    }
  }
  for (size_t i = 0; i < graph.settings.size(); ++i) {
    if (HasChanged(graph.settings[i], nullptr))
      changes.push_back({GraphChange::kSetting, -1, static_cast<int>(i)});
  }
  return changes;
}

}  // namespace devguard
