#include "guard/rules/out_of_memory.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "guard/base/format.h"

namespace devguard {
namespace {

using BytesByKind = std::array<int64_t, kMemoryKinds>;

struct FullGpu {
  const FailedAllocation& failed;
  const GpuFill& fill;
  const MemorySurvey& survey;
  const std::vector<MemoryShare>& shares;  // Of that GPU, the largest first.
  const BytesByKind& kinds;
  const Cure& at_site;  // Its "activity" is "loading", "evaluating" or neither.
  FindAdder find_adder;
};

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

// The cure follows from who holds the most. The message is empty if no cure is known.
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
  // torch reports a large request rounded up to its segment.
  constexpr int64_t kSegmentStep = 2 << 20;
  if (std::max({state, tensors, unheld}) + kSegmentStep < gpu.failed.bytes)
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

constexpr size_t kHoldersNamed = 6;
// A CUDA context and its libraries take up to about this much.
constexpr int64_t kOwnOverhead = 1'500'000'000;

enum class Shortage : uint8_t {
  kUnknownSize,
  kTooLarge,
  kFragmentation,
  kOtherProcess,
  kOutsideTorch,
  kLiveData
};

absl::string_view Between(absl::string_view text, absl::string_view before,
                          absl::string_view after) {
  const size_t begin = text.find(before);
  if (begin == absl::string_view::npos) return {};
  text.remove_prefix(begin + before.size());
  return text.substr(0, text.find(after));
}

int64_t OutsideTorch(const GpuFill& fill) {
  return std::max<int64_t>(fill.total - fill.free - fill.reserved, 0);
}

Shortage ShortageOf(int64_t wanted, const GpuFill& fill) {
  if (wanted == 0) return Shortage::kUnknownSize;
  if (wanted > fill.allowed) return Shortage::kTooLarge;
  // The allocator rounds a request up, so a few spare megabytes are no fragmentation.
  const int64_t cached = fill.reserved - fill.allocated;
  if (fill.Room() >= wanted && cached >= fill.reserved / 10) return Shortage::kFragmentation;
  if (fill.allowed < fill.reserved + fill.free) return Shortage::kLiveData;
  const auto is_decisive = [&](int64_t bytes) {
    return bytes >= fill.total / 10 && fill.Room() + bytes >= wanted;
  };
  if (is_decisive(fill.other_processes.value_or(0))) return Shortage::kOtherProcess;
  return is_decisive(OutsideTorch(fill) - kOwnOverhead) ? Shortage::kOutsideTorch
                                                        : Shortage::kLiveData;
}

std::string DescribeShortage(Shortage shortage, const FailedAllocation& failed,
                             const GpuFill& fill) {
  const std::string wanted = absl::StrCat("It needs ", FormatBytes(failed.bytes));
  const std::string gpu = absl::StrCat("cuda:", failed.gpu);
  const std::string limit =
      absl::StrCat("the ", FormatBytes(fill.allowed),
                   fill.allowed < fill.total ? " that this process may use of " : " of ", gpu);
  switch (shortage) {
    case Shortage::kUnknownSize:
      return absl::StrCat("torch does not say how much it needs. Live data takes ",
                          FormatBytes(fill.allocated), " of ", limit, ".");
    case Shortage::kTooLarge:
      return absl::StrCat(wanted, " in one piece, which is more than ", limit, ".");
    case Shortage::kFragmentation:
      return absl::StrCat(
          wanted, ". The cause is fragmentation: ", FormatBytes(fill.reserved - fill.allocated),
          " of ", gpu, " are cached and free, but not in one piece.");
    case Shortage::kOtherProcess:
      return absl::StrCat(wanted, ". The cause is another process: others hold ",
                          FormatBytes(fill.other_processes.value_or(0)), " of ", limit, ".");
    case Shortage::kOutsideTorch:
      return absl::StrCat(wanted, ", but ", FormatBytes(OutsideTorch(fill)), " of ", limit,
                          " are held outside torch, by another process or another library.");
    case Shortage::kLiveData:
      break;
  }
  return absl::StrCat(wanted, ". The cause is live data, which takes ", FormatBytes(fill.allocated),
                      " of ", limit, ".");
}

std::string DescribeShare(const MemoryShare& share, const MemorySurvey& survey,
                          const SiteTable& sites) {
  const std::string origins = DescribeOrigins(share.origins, sites);
  const std::string count = Plural(share.live.tensors, "tensor");
  std::string what = count + " with no holder found";
  if (share.holder != Holding::kNoHolder) {
    const std::string name = survey.holders[share.holder].Name();
    what =
        absl::StrCat(share.kind == MemoryKind::kSavedActivations ? "the graph of " : "", name, ": ",
                     share.kind == MemoryKind::kTensors ? count : MemoryKindName(share.kind));
  }
  return absl::StrFormat("\n%10s  %s%s%s", FormatBytes(share.live.bytes), what,
                         origins.empty() ? "" : ", from ", origins);
}

std::string DescribeTotals(const BytesByKind& kinds, const GpuFill& fill) {
  std::vector<std::string> parts;
  const auto add = [&](absl::string_view name, int64_t bytes) {
    if (bytes > 0 && bytes >= fill.allocated / 1000)
      parts.push_back(absl::StrCat(name, " ", FormatBytes(bytes)));
  };
  int64_t traced = 0;
  for (int i = 0; i < kMemoryKinds; ++i) {
    const auto kind = static_cast<MemoryKind>(i);
    add(kind == MemoryKind::kTensors ? "other tensors" : MemoryKindName(kind), kinds[i]);
    traced += kinds[i];
  }
  add("no known origin", fill.allocated - traced);
  add("cached and free", fill.reserved - fill.allocated);
  add("other processes", fill.other_processes.value_or(0));
  return parts.empty() ? "" : absl::StrCat("\nIn all: ", absl::StrJoin(parts, ", "), ".");
}

absl::StatusOr<int64_t> ParseRequest(absl::string_view size) {
  return ParseBytes(absl::StrReplaceAll(size, {{"bytes", ""}}));
}

// `text` is what follows "Allocation on device ". Before torch 2.10 the GPU's number is written as
// one raw byte, which for GPU 0 ends the message.
std::optional<FailedAllocation> ParseMallocAsyncFailure(absl::string_view text) {
  const size_t end = text.find(" would exceed allowed memory");
  if (end == absl::string_view::npos)
    return text.empty() || text[0] == '\n' ? std::optional(FailedAllocation{}) : std::nullopt;
  FailedAllocation failed;
  if (!absl::SimpleAtoi(text.substr(0, end), &failed.gpu))
    failed.gpu = static_cast<uint8_t>(text[0]);
  const absl::string_view line = Between(text, "\nRequested", "\n");
  failed.bytes = ParseRequest(Between(line, ": ", "\n")).value_or(0);
  return failed;
}

}  // namespace

std::optional<FailedAllocation> ParseOutOfMemory(absl::string_view text) {
  constexpr absl::string_view kMallocAsync = "Allocation on device ";
  if (const size_t at = text.find(kMallocAsync); at != absl::string_view::npos)
    return ParseMallocAsyncFailure(text.substr(at + kMallocAsync.size()));
  const absl::StatusOr<int64_t> bytes =
      ParseRequest(Between(text, "CUDA out of memory. Tried to allocate ", ". GPU "));
  int gpu = 0;
  if (!bytes.ok() || !absl::SimpleAtoi(Between(text, ". GPU ", " "), &gpu)) return std::nullopt;
  return FailedAllocation{gpu, *bytes};
}

Explanation ExplainOutOfMemory(const FailedAllocation& failed, const GpuFill& fill,
                               const MemorySurvey& survey, const SiteTable& sites,
                               const Cure& at_site, FindAdder find_adder) {
  std::vector<MemoryShare> shares = SharesOf(survey);
  std::erase_if(shares, [&](const MemoryShare& share) { return share.gpu != failed.gpu; });
  BytesByKind kinds{};
  for (const MemoryShare& share : shares) kinds[static_cast<int>(share.kind)] += share.live.bytes;

  const Shortage shortage = ShortageOf(failed.bytes, fill);
  std::string message = DescribeShortage(shortage, failed, fill);
  for (const MemoryShare& share : absl::MakeSpan(shares).subspan(0, kHoldersNamed)) {
    if (share.live.bytes >= shares.front().live.bytes / 100)
      message += DescribeShare(share, survey, sites);
  }
  message += DescribeTotals(kinds, fill);
  if (!survey.is_complete) message += "\nThe search for holders ran out of time.";

  Cure cure;
  // Every full GPU has some fragmentation, which must not hide a cure for the rest.
  const bool is_unclear =
      shortage == Shortage::kFragmentation || shortage == Shortage::kUnknownSize;
  if (shortage == Shortage::kLiveData || (is_unclear && fill.allocated > fill.allowed / 3 * 2)) {
    // What has no known origin might be the real cause.
    const int64_t known = std::accumulate(kinds.begin(), kinds.end(), int64_t{0});
    if (fill.allocated - known <= std::max(known, failed.bytes))
      cure.explanation =
          CureForLiveData({failed, fill, survey, shares, kinds, at_site, find_adder});
  } else if (shortage == Shortage::kTooLarge) {
    cure.explanation.message =
        "Check the shapes on this line for a broadcast that was not meant, or work in pieces.";
  } else if (!is_unclear) {
    cure.explanation.message =
        "nvidia-smi lists the processes on each GPU, and CUDA_VISIBLE_DEVICES chooses another.";
  }
  Explanation explanation = cure.Below(std::move(message));
  explanation.source = at_site.explanation.source;
  if (shortage == Shortage::kFragmentation && explanation.hint.empty())
    explanation.hint = at_site.Name("against_fragmentation");
  return explanation;
}

}  // namespace devguard
