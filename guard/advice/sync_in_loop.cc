// sync-in-loop: the host waits for the GPU on every step, and need not.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/advice/advice_rule.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

// A training step is two laps: one for its first operator and one for its backward pass.
constexpr uint32_t kOccasionalLaps = 10;

// The step counter's readings at an expression's latest sync.
struct PreviousSync : Ledger::RuleState {
  std::atomic<uint32_t> work = 0;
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
  const bool after_work = Replace(previous.work, step_counter.work()) != step_counter.work();
  const bool reads_element =
      sync.copy != nullptr && counter.caller.direct && sync.copy->bytes <= kOneElementBytes;
  const uint32_t laps = step_counter.laps() - Replace(previous.laps, step_counter.laps());
  const bool frequent = Replace(previous.exists, 1) == 0 || laps < kOccasionalLaps;

  const bool ends_upload = sync.copy != nullptr && sync.copy->kind == TransferKind::kHostToDevice;
  // Waiting for an event is how a pipeline is meant to be paced.
  const bool avoidable = !ends_upload && !sync.protects_buffer && !counter.caller.through_library &&
                         !sync.event.incidental && sync.event.fence.type != Fence::kEvent;
  if (avoidable && frequent && (after_work || reads_element)) counter.Add(Rule::kSyncInLoop);
}

Remedy CureSync(const Advice& advice, const CopyEvidence& evidence, const std::string& /*cause*/) {
  const std::string waits = "The host waits here for all queued GPU work, on every step.";
  Remedy general{waits + "\nKeep the value on the GPU, or read it less often.",
                 "if step % 100 == 0: print(loss.item())"};
  if (!evidence.statement) return general;
  const Excerpt& line = *evidence.statement;
  const std::string tensor = line.Receiver(evidence.tensor);
  const std::string other = line.Receiver(evidence.other);
  switch (evidence.use) {
    case Use::kSummed:
      return Rewritten(waits + "\nAdd up on the GPU, and read the total once, after the loop.",
                       line, evidence.whole, tensor + ".detach()");
    case Use::kCollected:
      return Rewritten(waits + "\nCollect the tensors, and read them all at once.", line,
                       evidence.whole, tensor + ".detach().clone()",
                       absl::StrFormat("  # after the loop: torch.stack(%s).tolist()", other));
    case Use::kMaskedSum:
      if (!advice.mask || advice.partial_mask) break;
      return Rewritten(
          "A boolean mask makes the host wait while the GPU counts the hits.", line, evidence.whole,
          absl::StrFormat("torch.where(%s, %s, 0)", line.Text(evidence.other), tensor));
    case Use::kElement:
      if (!evidence.loop) break;
      return {"Each element is fetched from the GPU on its own. Fetch them all at once.",
              absl::StrFormat("%1$s = %1$s.cpu()", tensor), evidence.loop->InsertBefore()};
    case Use::kLoopVariable:
      if (!evidence.loop) break;
      return Rewritten("Each element is fetched from the GPU on its own. Fetch them all at once.",
                       *evidence.loop, evidence.iterated,
                       evidence.loop->Receiver(evidence.iterated) + ".cpu()");
    case Use::kStatement:
      if (advice.downloads) break;
      return {waits + "\ntorch keeps its own work in order, so only a timer needs this.",
              "pass  # was: " + line.Text(evidence.whole), line.Replace()};
    case Use::kCondition:
      return {waits + "\nChoose on the GPU, or test less often.",
              absl::StrFormat("torch.where(%s, if_true, if_false)", line.Text(evidence.whole))};
    default:
      break;
  }
  if (advice.mask && (evidence.use == Use::kMaskedSum || evidence.use == Use::kMasked)) {
    return {
        "Selecting makes the host wait while the GPU counts the hits. Keep the shape fixed "
        "instead.",
        absl::StrFormat("torch.where(%s%s, %s, 0)", other, advice.partial_mask ? "[..., None]" : "",
                        tensor)};
  }
  if (evidence.call && evidence.call->function == "nonzero") {
    return {"The host waits while the GPU counts the hits. Give the result a fixed size instead.",
            "torch.nonzero_static(mask, size=most_hits)"};
  }
  const std::string read = line.Text(evidence.whole);
  if (read.empty()) return general;
  return {general.message,
          absl::StrCat("if step % 100 == 0: ",
                       evidence.use == Use::kStatement ? read : "value = " + read)};
}

}  // namespace

constexpr AdviceRule advice_rules::kSyncInLoop = {
    .on_sync = CountNeedlessSync,
    .explain = CureSync,
};

}  // namespace devguard
