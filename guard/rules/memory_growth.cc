#include "guard/rules/memory_growth.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

constexpr int64_t kMinSteps = 8;
// With no statement to judge by, only a long rise is telling.
constexpr int64_t kMinPassesWithoutSource = 32;

bool LooksMeant(bool is_graph, int64_t passes, const GrowthEvidence& evidence) {
  if (evidence.is_limited || (!evidence.statement && passes < kMinPassesWithoutSource)) return true;
  if (!is_graph) return evidence.is_working_data;
  return evidence.is_differentiated ||
         (passes < kMinSteps && evidence.may_be_differentiated && !evidence.is_evaluation);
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

std::optional<Explanation> ExplainGrowth(const Growth& growth, const GrowingHolder& growing,
                                         const MemorySurvey& survey, int64_t room,
                                         const SiteTable& sites, const GrowthEvidence& evidence) {
  const bool is_graph = 2 * growing.saved_bytes > growing.live.bytes;
  const MemoryHolder holder =
      growing.holder == Holding::kNoHolder ? MemoryHolder{} : survey.holders[growing.holder];
  const bool trains = growth.passes >= kMinSteps;
  const bool is_extended = growth.rise == Rise::kLargerTensor;
  const int64_t items = is_extended ? evidence.rows : holder.items;
  if (LooksMeant(is_graph, growth.passes, evidence) || (!trains && items < kMinSteps))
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
  const char* unit = trains || evidence.keeps_one_per_step ? "step" : "item";
  if (is_extended && !trains) unit = "row";

  Explanation explanation;
  explanation.source = evidence.statement.value_or(Excerpt{}).text;
  const std::vector<MemoryLine> lines = MemoryByLine(growing.origins, sites);
  if (!lines.empty()) explanation.origin = lines.front().site;
  std::string& message = explanation.message;
  message = absl::StrCat(
      "GPU memory rises by ", FormatBytes(per_step), " per ", unit,
      ". At this rate, cuda:", growing.gpu, " is full in about ",
      Plural(Rounded(room / per_step), unit), ".\n",
      holder.path.empty() ? "Something that no variable leads to" : holder.Name(), " holds ",
      FormatBytes(growing.live.bytes), is_graph ? " through its autograd graph" : "", ", from ",
      DescribeOrigins(growing.origins, sites), ".");
  if (!is_graph) {
    message += "\nKeep only the part that is needed, or move it to the CPU.";
  } else if (const std::optional<Fix> fix = DetachWhatIsAdded(evidence);
             fix && (!evidence.may_be_differentiated || (evidence.is_evaluation && !trains))) {
    explanation.hint = fix->hint;
    explanation.edit = fix->edit;
  } else {
    message +=
        "\nIf no backward pass needs that graph, detach what is kept, or compute it under "
        "torch.no_grad().";
  }
  return explanation;
}

std::optional<Fix> DetachWhatIsAdded(const GrowthEvidence& evidence) {
  if (!evidence.statement || !evidence.tensor) return std::nullopt;
  const Excerpt& statement = *evidence.statement;
  return Fix{statement.With(*evidence.tensor, statement.Receiver(*evidence.tensor) + ".detach()"),
             statement.Replace()};
}

std::string DescribeEndOfGrowth(const Site& site, int64_t bytes) {
  return absl::StrCat("devguard: the memory-growth at ", FileAndLine(site.file, site.line),
                      " has stopped at ", FormatBytes(bytes), ", so that finding is withdrawn.");
}

}  // namespace devguard
