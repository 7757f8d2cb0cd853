#include "guard/rules/memory_cures.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace devguard {
namespace {

// A holder with this many items is taken for a collection that some line adds to.
constexpr int64_t kManyItems = 3;

Explanation InWords(std::string message) { return {.message = std::move(message)}; }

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

// Only for a collection whose source shows which line adds to it.
Explanation CureByAdder(const FullGpu& gpu, const MemoryShare& share, std::string otherwise) {
  const bool collects =
      share.keeper == Keeper::kVariable && gpu.survey.holders[share.holder].items >= kManyItems;
  Explanation cure = collects ? gpu.find_adder(share).explanation : Explanation{};
  return cure.message.empty() ? InWords(std::move(otherwise)) : cure;
}

}  // namespace

Explanation CureForLiveData(const FullGpu& gpu) {
  if (std::string cure = CureByKeeper(gpu); !cure.empty()) return InWords(std::move(cure));
  const std::string activity = gpu.at_site.Name("activity");
  if (activity == "loading") return gpu.at_site.explanation;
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
  const bool saved_most = saved >= std::max(state, tensors);
  if (saved > 0 && activity == "evaluating" && (saved_most || saved >= gpu.failed.bytes))
    return gpu.at_site.explanation;
  if (saved > 0 && saved_most)
    return CureByAdder(gpu, largest(MemoryKind::kSavedActivations),
                       "Without a backward pass, use torch.no_grad(). For training, use a smaller "
                       "batch, autocast or activation checkpointing.");
  if (std::max({state, tensors, unheld}) < gpu.failed.bytes)
    return InWords("This one tensor is larger than anything that could be freed.");
  // The model is not to blame if it would have fitted without a good share of other tensors.
  const bool tensors_decide =
      tensors >= gpu.fill.allocated / 5 && gpu.fill.Room() + tensors >= gpu.failed.bytes;
  if (state >= std::max(tensors, unheld) && !tensors_decide) {
    return InWords(
        state == of(MemoryKind::kParameters)
            ? "The weights take the most. Load them in a narrower type, or spread them over "
              "several GPUs."
            : "The model's state takes the most, which a smaller batch does not change. Train "
              "fewer parameters, or shard them.");
  }
  return tensors < unheld ? Explanation{} : CureByAdder(gpu, largest(MemoryKind::kTensors), "");
}

}  // namespace devguard
