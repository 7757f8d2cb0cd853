#include "guard/advice/ranking.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "guard/base/paths.h"

namespace devguard {
namespace {

const AdviceRule& DefinitionOf(Rule wanted) {
  const AdviceRule* found = nullptr;
  ForEachAdviceRule([&](Rule rule, const AdviceRule& definition) {
    if (rule == wanted) found = &definition;
  });
  return *found;
}

// The first rule whose pattern has occurred often enough, and that number.
std::optional<std::pair<Rule, int64_t>> Diagnose(const Costs& costs) {
  for (const Rule rule : kAdviceRules) {
    const auto occurrences = DefinitionOf(rule).occurrences;
    const int64_t count = occurrences != nullptr ? occurrences(costs) : costs.habits.of(rule).count;
    if (count >= kAdviceRepeats) return std::pair(rule, count);
  }
  return std::nullopt;
}

// Only some of the builds are timed.
int64_t BuildTime(const Costs& costs, int64_t count) {
  return costs.habits.timed_builds == 0 ? 0
                                        : costs.habits.build_ns / costs.habits.timed_builds * count;
}

int64_t PredictSaving(Rule rule, const Costs& costs, int64_t build_ns) {
  const auto predict = DefinitionOf(rule).predict_saving;
  return predict != nullptr ? predict(costs, build_ns) : costs.stalls.avoidable_ns;
}

}  // namespace

std::vector<Advice> FindAdvice(const CostTable& table) {
  std::vector<Advice> found;
  std::set<ExpressionId> covered;  // Causes that another expression's advice includes.
  for (const auto& [expression, own] : table) {
    const auto diagnosis = expression == kNowhere ? std::nullopt : Diagnose(own);
    if (!diagnosis) continue;
    const auto [rule, count] = *diagnosis;
    Costs costs = own;
    if (const auto cause = table.find(own.cause);
        DefinitionOf(rule).includes_cause && cause != table.end()) {
      covered.insert(own.cause);
      costs.Add(cause->second);
      costs.stalls.idle_after_ns = costs.stalls.idle_before_ns =
          own.stalls.idle_after_ns + cause->second.stalls.idle_after_ns;
    }
    const Costs::Transfers& uploads = costs.of(TransferKind::kHostToDevice);
    const Costs::Transfers& downloads = costs.of(TransferKind::kDeviceToHost);
    Advice advice{rule,
                  expression,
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
    return !DefinitionOf(advice.rule).includes_cause && covered.contains(advice.expression);
  });
  const auto rank = [](const Advice& advice) {
    return std::tuple(advice.saving_seconds ? advice.saving_seconds : advice.cost_seconds,
                      advice.bytes, advice.count);
  };
  std::stable_sort(found.begin(), found.end(),
                   [&](const Advice& a, const Advice& b) { return rank(a) > rank(b); });
  return found;
}

Explanation ExplainAdvice(const Advice& advice, const CopyEvidence& evidence,
                          const std::optional<Site>& cause) {
  Remedy remedy = DefinitionOf(advice.rule)
                      .explain(advice, evidence,
                               cause ? FileAndLine(cause->file, cause->line) : "another line");
  return {evidence.statement ? evidence.statement->text : "", std::move(remedy.message),
          std::move(remedy.hint), std::move(remedy.edit), cause};
}

}  // namespace devguard
