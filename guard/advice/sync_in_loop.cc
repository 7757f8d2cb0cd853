// sync-in-loop: the host waits for the GPU on every step, and need not.
#include "guard/advice/advice_rule.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

// A training step is two laps: one for its first operator and one for its backward pass.
constexpr uint32_t kOccasionalLaps = 10;

// The step counter's readings at an expression's latest sync.
struct PreviousSync : Ledger::RuleState {
  std::atomic<uint32_t> operators = 0;
  std::atomic<uint32_t> laps = 0;
  std::atomic<uint32_t> exists = 0;
};

// Not one atomic exchange, which would be a locked instruction. A race only loses a count.
uint32_t Replace(std::atomic<uint32_t>& word, uint32_t value) {
  const uint32_t before = word.load(std::memory_order_relaxed);
  word.store(value, std::memory_order_relaxed);
  return before;
}

[[gnu::hot]] void CountNeedlessSync(const SeenSync& sync, const Counter& counter) {
  auto& previous = counter.StateOf<PreviousSync>(Rule::kSyncInLoop);
  // With no work between its syncs, this is one call that saves or moves many tensors.
  const bool after_work =
      Replace(previous.operators, step_counter.operators()) != step_counter.operators();
  const bool reads_element =
      sync.copy != nullptr && counter.caller.direct && sync.copy->bytes <= kOneElementBytes;
  const uint32_t laps = step_counter.laps() - Replace(previous.laps, step_counter.laps());
  const bool frequent = Replace(previous.exists, 1) == 0 || laps < kOccasionalLaps;

  // The upload rules judge the user's own uploads. A library's may be in the table of causes.
  const bool ends_upload = sync.copy != nullptr && sync.copy->kind == TransferKind::kHostToDevice;
  const bool own_upload = ends_upload && counter.caller.direct;
  // Waiting for an event is how a pipeline is meant to be paced.
  const bool avoidable = !own_upload && !sync.protects_buffer &&
                         !(sync.event.incidental && counter.caller.direct) &&
                         sync.event.fence.type != Fence::kEvent;
  if (avoidable && frequent && (after_work || reads_element)) counter.Add(Rule::kSyncInLoop);
}

Facts ReadsOf(const Costs& costs) {
  const Costs::Transfers& reads = costs.of(TransferKind::kDeviceToHost);
  return {{"read_bytes", reads.bytes / std::max<int64_t>(reads.count, 1)},
          {"has_mask", costs.habits.masks > 0},
          {"is_partial_mask", costs.habits.partial_masks > 0}};
}

}  // namespace

constexpr AdviceRule advice_rules::kSyncInLoop = {
    .on_sync = CountNeedlessSync,
    .facts = ReadsOf,
};

}  // namespace devguard
