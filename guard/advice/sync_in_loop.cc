// sync-in-loop: the host waits for the GPU on every step, and need not.
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/advice/advice_rule.h"
#include "guard/advice/sync_causes.h"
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

// These frames of torch's only pass on what the user's own line has asked for.
bool OnlyForwards(const Site& inside) {
  return absl::EndsWith(inside.file, "/torch/_tensor.py") ||
         absl::EndsWith(inside.file, "/torch/_tensor_str.py") ||
         (absl::StrContains(inside.file, "/torch/") && inside.function == "synchronize");
}

std::vector<Fix> KeepOnGpu(const AdviceEvidence& evidence, const std::string& tensor,
                           const std::string& conversion) {
  std::vector<Fix> fixes = {Rewrite(*evidence.statement, evidence.sync.whole, tensor)};
  for (const Excerpt& reader : evidence.sync.accumulator->readers)
    fixes.push_back({conversion, reader.InsertBefore()});
  return fixes;
}

// Python adds in double precision, or in integers. The sum on the GPU has to do the same.
std::vector<Fix> SumOnGpu(const Habit& habit, const std::string& tensor) {
  const AdviceEvidence& evidence = habit.evidence;
  const Accumulator& total = *evidence.sync.accumulator;
  const Costs::Transfers& reads = habit.costs.of(TransferKind::kDeviceToHost);
  const int64_t bytes = reads.bytes / std::max<int64_t>(reads.count, 1);
  // A count has eight bytes, and nearly everything of two or four is a float.
  if (total.is_float || bytes == 2 || bytes == 4)
    return KeepOnGpu(evidence, tensor + ".detach().double()",
                     absl::StrFormat("%1$s = float(%1$s)", total.name));
  if (bytes != 8 || total.is_scaled || evidence.torch.empty()) return {};
  return KeepOnGpu(
      evidence, tensor + ".detach()",
      absl::StrFormat("%1$s = %2$s.as_tensor(%1$s).item()", total.name, evidence.torch));
}

Remedy CureMask(const Habit& habit) {
  const AdviceEvidence& evidence = habit.evidence;
  const SyncEvidence& sync = evidence.sync;
  Remedy remedy{
      "A boolean mask makes the host wait while the GPU counts the hits. torch.where() keeps the "
      "shape, and does not."};
  if (sync.use != Use::kMaskedSum || habit.costs.habits.partial_masks > 0 || evidence.torch.empty())
    return remedy;
  const Excerpt& line = *evidence.statement;
  remedy.fixes = {Rewrite(line, sync.whole,
                          absl::StrFormat("%s.where(%s, %s, 0)", evidence.torch,
                                          line.Text(sync.mask), line.Text(sync.tensor)))};
  return remedy;
}

std::optional<Remedy> CureByUse(const Habit& habit) {
  const AdviceEvidence& evidence = habit.evidence;
  const SyncEvidence& sync = evidence.sync;
  const std::string waits = "The host waits here for all queued GPU work, on every step";
  if (!evidence.statement) return Remedy{waits + "."};
  const std::string one_by_one =
      "Each element is fetched from the GPU on its own. Fetch them all at once.";
  const std::string idle = waits + ".\ntorch keeps the work of one stream in order by itself.";
  const Excerpt& line = *evidence.statement;
  const std::string tensor = line.Receiver(sync.tensor);
  switch (sync.use) {
    case Use::kUnknown:
    case Use::kNeeded:
      return std::nullopt;
    case Use::kUnused:
      return Remedy{waits + ", for a value that nothing uses."};
    case Use::kLogged:
      return Remedy{waits + ", only to log a value.\nLogging less often would spare it that."};
    case Use::kSummed:
      return Remedy{waits + ".\nAdd up on the GPU, and read the total when it is needed.",
                    sync.accumulator ? SumOnGpu(habit, tensor) : std::vector<Fix>{}};
    case Use::kCollected: {
      Remedy remedy{waits + ".\nCollect the tensors, and read them all at once."};
      if (sync.accumulator && !evidence.torch.empty())
        remedy.fixes =
            KeepOnGpu(evidence, tensor + ".detach().clone()",
                      absl::StrFormat("%1$s = %2$s.stack(%1$s).flatten().tolist() if %1$s else []",
                                      sync.accumulator->name, evidence.torch));
      return remedy;
    }
    case Use::kMasked:
    case Use::kMaskedSum:
      return habit.costs.habits.masks > 0 ? std::optional(CureMask(habit)) : std::nullopt;
    case Use::kElement:
      return Remedy{
          one_by_one,
          {{absl::StrFormat("%1$s = %1$s.cpu()", tensor), evidence.loop->InsertBefore()}}};
    case Use::kLoopVariable:
      return Remedy{one_by_one,
                    {Rewrite(*evidence.loop, sync.iterated,
                             evidence.loop->Receiver(sync.iterated) + ".cpu()")}};
    case Use::kIdleWait:
      return Remedy{idle, {{"pass  # was: " + line.Text(sync.whole), line.Replace()}}};
    case Use::kDoubtfulWait:
      return Remedy{idle + " Only a timer or a second stream needs this."};
  }
  return std::nullopt;
}

std::optional<Remedy> CureSync(const Habit& habit) {
  if (habit.library != nullptr) return habit.library->Explain(habit.evidence);
  // The user can do nothing about the rest of a library's syncs. The ledger still lists them.
  if (habit.inside != nullptr && !OnlyForwards(*habit.inside)) return std::nullopt;
  const auto& call = habit.evidence.call;
  if (const SyncCause* known = call ? FindSyncCause(call->function) : nullptr)
    return known->Explain(habit.evidence);
  return CureByUse(habit);
}

}  // namespace

constexpr AdviceRule advice_rules::kSyncInLoop = {
    .on_sync = CountNeedlessSync,
    .explain = CureSync,
};

}  // namespace devguard
