#include "guard/rules/memory_growth.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

constexpr int64_t kMinSteps = 8;
// With no statement to judge by, only a long rise is telling.
constexpr int64_t kMinPassesWithoutSource = 32;

int NumberIn(const Cure& cure, const std::string& role) {
  int number = 0;
  return absl::SimpleAtoi(cure.Name(role), &number) ? number : 0;
}

// To two digits, since it is an estimate.
int64_t Rounded(int64_t number) {
  int64_t scale = 1;
  while (number / scale >= 100) scale *= 10;
  return number / scale * scale;
}

}  // namespace

std::vector<GrowingHolder> GrowingHolders(const Growth& growth, const MemorySurvey& survey) {
  std::map<std::pair<int, int>, GrowingHolder> found;
  for (const Holding& holding : survey.holdings) {
    if (holding.kind < MemoryKind::kTensors || !growth.lines.contains(holding.made)) continue;
    GrowingHolder& growing =
        found.try_emplace({holding.holder, holding.gpu}, GrowingHolder{holding.holder, holding.gpu})
            .first->second;
    growing.live.Add(holding.live);
    growing.origins[holding.made].Add(holding.live);
    growing.saved_bytes += holding.kind == MemoryKind::kSavedActivations ? holding.live.bytes : 0;
  }
  std::vector<GrowingHolder> holders;
  for (auto& [key, growing] : found) {
    // An unfinished search may have missed a holder that explains the growth.
    const bool is_known = growing.holder != Holding::kNoHolder || survey.is_complete;
    if (is_known && growing.live.bytes >= GrowthTracker::kMinBytes / 2 &&
        (growth.rise == Rise::kLargerTensor || growing.live.tensors >= GrowthTracker::kMinTensors))
      holders.push_back(std::move(growing));
  }
  std::ranges::stable_sort(holders, std::greater(),
                           [](const GrowingHolder& growing) { return growing.live.bytes; });
  return holders;
}

std::optional<GrowthWarning> ExplainGrowth(
    const Growth& growth, const GrowingHolder& growing, const MemorySurvey& survey, int64_t room,
    const SiteTable& sites, absl::FunctionRef<std::optional<Cure>(const Facts& facts)> find_cure) {
  const std::vector<MemoryLine> lines = MemoryByLine(growing.origins, sites);
  if (lines.empty()) return std::nullopt;
  const bool is_graph = 2 * growing.saved_bytes > growing.live.bytes;
  const MemoryHolder holder =
      growing.holder == Holding::kNoHolder ? MemoryHolder{} : survey.holders[growing.holder];
  const bool trains = growth.passes >= kMinSteps;
  const bool is_extended = growth.rise == Rise::kLargerTensor;
  const std::optional<Cure> cure = find_cure({{"is_graph", is_graph}, {"trains", trains}});
  if (!cure) return std::nullopt;
  const Site adder{cure->Name("file"), NumberIn(*cure, "line"), cure->Name("function")};
  const int64_t items = is_extended ? NumberIn(*cure, "rows") : holder.items;
  if ((adder.line == 0 && growth.passes < kMinPassesWithoutSource) ||
      (!trains && items < kMinSteps))
    return std::nullopt;
  // torch.cat needs room for the old tensor and the new one at once.
  if (is_extended) room = std::max<int64_t>(room - growing.live.bytes, 0) / 2;

  double rate =
      static_cast<double>(growing.live.bytes) / static_cast<double>(std::max<int64_t>(items, 1));
  if (trains) {
    LiveMemory rising;
    for (const auto& [expression, live] : growth.lines) rising.Add(live);
    rate = static_cast<double>(growth.bytes) / static_cast<double>(growth.passes) *
           static_cast<double>(growing.live.bytes) / static_cast<double>(rising.bytes);
  }
  const int64_t per_step = std::max<int64_t>(static_cast<int64_t>(rate), 1);
  const std::string unit = trains ? "step" : is_extended ? "row" : cure->Name("unit", "item");

  Explanation explanation = cure->Below(absl::StrCat(
      "GPU memory rises by ", FormatBytes(per_step), " per ", unit, ". At this rate, cuda:",
      growing.gpu, " is full in about ", Plural(Rounded(room / per_step), unit), ".\n",
      holder.path.empty() ? "Something that no variable leads to" : holder.Name(), " holds ",
      FormatBytes(growing.live.bytes), is_graph ? " through its autograd graph" : "", ", from ",
      DescribeOrigins(growing.origins, sites), "."));
  explanation.origin = lines.front().site;
  return GrowthWarning{adder.line > 0 ? adder : lines.front().site, std::move(explanation)};
}

std::string DescribeEndOfGrowth(const Site& site, int64_t bytes) {
  return absl::StrCat("devguard: the memory-growth at ", FileAndLine(site.file, site.line),
                      " has stopped at ", FormatBytes(bytes), ", so that finding is withdrawn.");
}

}  // namespace devguard
