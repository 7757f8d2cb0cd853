#include "guard/rules/memory_cures.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

// A holder with this many items is taken for a collection that some line adds to.
constexpr int64_t kManyItems = 3;

void OfferFix(const Fix& fix, Explanation& explanation) {
  explanation.hint = fix.hint;
  explanation.edit = fix.edit;
}

std::string CureForKeeper(Keeper keeper, const std::string& name) {
  switch (keeper) {
    case Keeper::kVariable:
    case Keeper::kRunningCall:
      break;
    case Keeper::kPredictions:
      return "For its metrics, the Trainer joins the outputs of all batches on the GPU, so a "
             "smaller batch does not help. Set eval_accumulation_steps to move them to the CPU, or "
             "shrink them with preprocess_logits_for_metrics.";
    case Keeper::kHook:
      return absl::StrCat("A hook in ", name,
                          " keeps them. Call remove() on its handle, or have it store less.");
    case Keeper::kCache:
      return absl::StrCat(name,
                          " has an lru_cache, which keeps its results and its arguments alive, "
                          "`self` too. Call its cache_clear(), or keep the result on the object.");
    case Keeper::kStoredError:
      return absl::StrCat(name,
                          " holds an exception, whose traceback keeps the variables of its frames "
                          "alive. Keep only its text.");
    case Keeper::kHandledError:
      return "This runs inside an except block, whose exception keeps the frames of the failed "
             "attempt alive. Retry after the block.";
    case Keeper::kLatestError:
      return "The previous error keeps its frames alive. Raising a trivial one, such as 1/0, frees "
             "them.";
  }
  return "";
}

// Only for a keeper without which the allocation would have fitted.
std::string CureByKeeper(const FullGpu& gpu) {
  for (const MemoryShare& share : gpu.shares) {
    if (share.keeper <= Keeper::kRunningCall) continue;
    int64_t bytes = 0;
    for (const MemoryShare& other : gpu.shares)
      bytes += other.keeper == share.keeper ? other.live.bytes : 0;
    if (bytes >= gpu.fill.allocated / 4 && gpu.fill.Room() + bytes >= gpu.failed.bytes)
      return CureForKeeper(share.keeper, gpu.survey.holders[share.holder].Name());
  }
  return "";
}

std::string CureForLoad(const FullGpuEvidence& evidence, Explanation& explanation) {
  if (const auto& call = evidence.load; call && call->Keyword("**").empty()) {
    OfferFix({call->excerpt.With(call->whole, call->Spell("map_location", "\"cpu\"", 1)),
              call->excerpt.Replace()},
             explanation);
  }
  return "torch.load puts the checkpoint on the GPU, beside what is there already. With "
         "map_location=\"cpu\" it takes no room there, and load_state_dict still copies it into a "
         "model.";
}

// Empty unless the holder is a collection, and the source shows which line adds to it.
GrowthEvidence AdderOf(const FullGpu& gpu, const MemoryShare& share) {
  const bool collects =
      share.keeper == Keeper::kVariable && gpu.survey.holders[share.holder].items >= kManyItems;
  return collects ? gpu.find_adder(share) : GrowthEvidence{};
}

std::string CureForEvaluation(const FullGpuEvidence& evidence, Explanation& explanation) {
  if (const auto& statement = evidence.evaluation; statement && !evidence.torch.empty()) {
    OfferFix({absl::StrCat("with ", evidence.torch, ".no_grad():\n    ",
                           absl::StrReplaceAll(statement->text, {{"\n", "\n    "}})),
              statement->Replace()},
             explanation);
  }
  return absl::StrCat(evidence.evaluated_module,
                      " is in eval mode, but still saves activations for a backward pass. "
                      "If none follows, evaluate under torch.no_grad().");
}

std::string CureForActivations(const FullGpu& gpu, const MemoryShare& share,
                               Explanation& explanation) {
  if (!gpu.evidence.evaluated_module.empty()) return CureForEvaluation(gpu.evidence, explanation);
  const GrowthEvidence adder = AdderOf(gpu, share);
  if (!adder.statement)
    return "Without a backward pass, use torch.no_grad(). For training, use a smaller batch, "
           "autocast or activation checkpointing.";
  const std::string keeps =
      absl::StrCat(FileAndLine(adder.statement->file, adder.statement->line), " adds to ",
                   gpu.survey.holders[share.holder].Name(), ", and keeps the graph of each term.");
  if (adder.is_differentiated)
    return keeps +
           " If the terms are independent, call backward() on each, and let the gradients add up.";
  if (const std::optional<Fix> fix = DetachWhatIsAdded(adder); fix && !adder.may_be_differentiated)
    OfferFix(*fix, explanation);
  return keeps + " If no backward pass needs them, detach what is added.";
}

std::string CureForTensors(const FullGpu& gpu, const MemoryShare& share) {
  const GrowthEvidence adder = AdderOf(gpu, share);
  if (!adder.statement) return "";
  return absl::StrCat(FileAndLine(adder.statement->file, adder.statement->line), " adds to ",
                      gpu.survey.holders[share.holder].Name(),
                      ". Keep only the part that is needed, or move it to the CPU.");
}

}  // namespace

std::string CureForLiveData(const FullGpu& gpu, Explanation& explanation) {
  if (std::string cure = CureByKeeper(gpu); !cure.empty()) return cure;
  if (gpu.evidence.is_loading) return CureForLoad(gpu.evidence, explanation);
  const auto of = [&](MemoryKind kind) { return gpu.kinds[static_cast<int>(kind)]; };
  const auto largest = [&](MemoryKind kind) {
    return *std::ranges::find(gpu.shares, kind, &MemoryShare::kind);
  };
  const int64_t state =
      of(MemoryKind::kParameters) + of(MemoryKind::kGradients) + of(MemoryKind::kOptimizerState);
  const int64_t saved = of(MemoryKind::kSavedActivations);
  const int64_t tensors = of(MemoryKind::kTensors);
  const int64_t unheld = of(MemoryKind::kUnheld);
  // Activations that a running layer has in its variables count as tensors.
  if (saved > 0 && (saved >= std::max(state, tensors) ||
                    (!gpu.evidence.evaluated_module.empty() && saved >= gpu.failed.bytes)))
    return CureForActivations(gpu, largest(MemoryKind::kSavedActivations), explanation);
  if (std::max({state, tensors, unheld}) < gpu.failed.bytes)
    return "This one tensor is larger than anything that could be freed.";
  // The model is not to blame if it would have fitted without a good share of other tensors.
  const bool tensors_decide =
      tensors >= gpu.fill.allocated / 5 && gpu.fill.Room() + tensors >= gpu.failed.bytes;
  if (state >= std::max(tensors, unheld) && !tensors_decide) {
    return state == of(MemoryKind::kParameters)
               ? "The weights take the most. Load them in a narrower type, or spread them over "
                 "several GPUs."
               : "The model's state takes the most, which a smaller batch does not change. Train "
                 "fewer parameters, or shard them.";
  }
  return tensors < unheld ? "" : CureForTensors(gpu, largest(MemoryKind::kTensors));
}

}  // namespace devguard
