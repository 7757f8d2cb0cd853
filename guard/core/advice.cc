#include "guard/core/advice.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace devguard {
namespace {

// The first pattern that an expression shows often enough names the cause best.
std::optional<std::pair<Rule, int64_t>> Diagnose(const Costs& costs) {
  const Costs::Habits& habits = costs.habits;
  const int64_t uploads = costs.of(TransferKind::kHostToDevice).count;
  const bool mostly_same = habits.same_uploads > 0 && habits.same_uploads * 10 >= uploads * 9;
  const std::pair<Rule, int64_t> counts[] = {
      {Rule::kRoundTrip, habits.round_trips},
      {Rule::kBuiltOnHost, habits.built_on_host},
      {Rule::kRepeatedUpload, mostly_same ? habits.same_uploads + 1 : 0},
      {Rule::kWidenedUpload, habits.widened},
      {Rule::kPageableCopy, habits.pageable},
      {Rule::kSyncInLoop, habits.needless_syncs}};
  for (const auto& count : counts) {
    if (count.second >= kAdviceRepeats) return count;
  }
  return std::nullopt;
}

// Only some of the builds are timed.
int64_t BuildTime(const Costs& costs, int64_t count) {
  return costs.habits.timed_builds == 0 ? 0
                                        : costs.habits.build_ns / costs.habits.timed_builds * count;
}

int64_t PredictSaving(Rule rule, const Costs& costs, int64_t build_ns) {
  const Costs::Stalls& stalls = costs.stalls;
  if (rule == Rule::kWidenedUpload) {
    // The sync stays. The cast goes, and so does part of the copy.
    const double share = static_cast<double>(costs.habits.widened_bytes) /
                         static_cast<double>(costs.of(TransferKind::kHostToDevice).bytes);
    const auto copying = static_cast<double>(costs.blocked_ns() - stalls.kernel_wait_ns);
    return std::min(build_ns, stalls.idle_before_ns) + static_cast<int64_t>(share * copying);
  }
  if (rule != Rule::kBuiltOnHost && rule != Rule::kRoundTrip) return stalls.avoidable_ns;
  // Host work goes too, and helps as far as the GPU was waiting for it.
  const int64_t spare = std::max(stalls.idle_before_ns, stalls.idle_after_ns) + stalls.copy_ns;
  return std::min(costs.blocked_ns() + build_ns, spare);
}

}  // namespace

std::vector<Advice> FindAdvice(const CostTable& table) {
  std::vector<Advice> found;
  std::set<SpotId> covered;  // Downloads that are the first half of a round trip.
  for (const auto& [spot, own] : table) {
    const auto diagnosis = spot == kNowhere ? std::nullopt : Diagnose(own);
    if (!diagnosis) continue;
    const auto [rule, count] = *diagnosis;
    Costs costs = own;
    if (const auto download = table.find(own.cause);
        rule == Rule::kRoundTrip && download != table.end()) {
      covered.insert(own.cause);
      costs.Add(download->second);
      costs.stalls.idle_after_ns = costs.stalls.idle_before_ns =
          own.stalls.idle_after_ns + download->second.stalls.idle_after_ns;
    }
    const Costs::Transfers& uploads = costs.of(TransferKind::kHostToDevice);
    const Costs::Transfers& downloads = costs.of(TransferKind::kDeviceToHost);
    Advice advice{rule,
                  spot,
                  own.cause,
                  count,
                  uploads.bytes + downloads.bytes,
                  downloads.count > 0,
                  costs.habits.masks > 0,
                  costs.habits.partial_masks > 0};
    const int64_t build_ns = BuildTime(costs, count);
    if (uploads.timed + costs.of(TransferKind::kSync).timed > 0)
      advice.cost_seconds = Seconds(costs.blocked_ns() + build_ns);
    if (costs.stalls.count > 0)
      advice.saving_seconds = Seconds(PredictSaving(rule, costs, build_ns));
    found.push_back(advice);
  }
  std::erase_if(found, [&](const Advice& advice) {
    return advice.rule != Rule::kRoundTrip && covered.contains(advice.spot);
  });
  const auto rank = [](const Advice& advice) {
    return std::tuple(advice.saving_seconds ? advice.saving_seconds : advice.cost_seconds,
                      advice.bytes, advice.count);
  };
  std::stable_sort(found.begin(), found.end(),
                   [&](const Advice& a, const Advice& b) { return rank(a) > rank(b); });
  return found;
}

}  // namespace devguard
