#include "guard/rules/out_of_memory.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "guard/base/format.h"
#include "guard/rules/memory_cures.h"

namespace devguard {
namespace {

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
