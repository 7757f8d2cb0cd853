#include "guard/advice/ranking.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace devguard {
namespace {

// A wait that loses less than this share of itself has kept the GPU busy.
constexpr double kBusyShare = 0.05;

const AdviceRule& DefinitionOf(Rule wanted) {
  const AdviceRule* found = nullptr;
  ForEachAdviceRule([&](Rule rule, const AdviceRule& definition) {
    if (rule == wanted) found = &definition;
  });
  return *found;
}

struct Diagnosis {
  Rule rule;
  int64_t count;
  Explanation explanation;
};

// The first rule whose pattern has occurred often enough, and which the source bears out.
std::optional<Diagnosis> Diagnose(ExpressionId expression, const ExpressionCosts& costs,
                                  const HostIndices& host_indices, const AdviceContext& context) {
  const Site& site = context.sites.SiteOf(expression);
  for (const Rule rule : kAdviceRules) {
    const AdviceRule& definition = DefinitionOf(rule);
    const int64_t count = definition.occurrences != nullptr ? definition.occurrences(costs)
                                                            : costs.habits.of(rule).count;
    if (count < kAdviceRepeats) continue;
    std::optional<Cure> cure = context.find_cure(
        {rule, expression, costs.cause, host_indices.contains(expression) ? &host_indices : nullptr,
         definition.facts != nullptr ? definition.facts(costs) : Facts{}});
    if (!cure || (definition.needs_source && cure->explanation.message.empty())) continue;
    if (!context.is_wanted(rule, site)) break;
    Explanation& found = cure->explanation;
    if (found.message.empty())
      found.message = absl::StrCat(RowOf(rule).description, "\n", RowOf(rule).help);
    if (found.cause.empty()) found.cause = absl::StrCat(site.file, ":", site.line);
    found.cause = absl::StrCat(RuleName(rule), " ", found.cause);
    return Diagnosis{rule, count, std::move(found)};
  }
  return std::nullopt;
}

void SetCosts(const Costs& costs, Finding& advice) {
  const Costs::Transfers& uploads = costs.of(TransferKind::kHostToDevice);
  const Costs::Transfers& syncs = costs.of(TransferKind::kSync);
  advice.bytes = uploads.bytes + costs.of(TransferKind::kDeviceToHost).bytes;
  // Only some of the builds are timed.
  const Costs::Habits& habits = costs.habits;
  const int64_t build_ns =
      habits.timed_builds == 0 ? 0 : habits.build_ns / habits.timed_builds * advice.count;
  if (uploads.timed + syncs.timed > 0) {
    advice.cost_seconds = Seconds(costs.blocked_ns() + build_ns);
    // An upload that never made the host wait has lost the time of its calls.
    advice.lost_seconds = Seconds(syncs.count > 0 ? syncs.lost_ns : uploads.blocked_ns);
  }
  if (costs.stalls.count == 0) return;
  const auto predict = DefinitionOf(advice.rule).predict_saving;
  advice.saving_seconds =
      Seconds(predict != nullptr ? predict(costs, build_ns) : costs.stalls.avoidable_ns);
}

// In a loop whose pace the GPU sets, a sync blocks for long and loses next to nothing. It does
// so on nearly every step, whereas another process on the GPU makes only some of the waits long.
bool IsHarmless(const Finding& advice, const Costs::Transfers& syncs, double run_seconds) {
  return advice.rule == Rule::kSyncInLoop && advice.cost_seconds &&
         syncs.long_waits * 5 >= syncs.count * 4 &&
         advice.Cost() < std::min(kBusyShare * *advice.cost_seconds, kNotableShare * run_seconds);
}

// For a second expression of the same line.
void Absorb(Finding& total, Finding part) {
  if (total.explanation.hint.empty() && !part.explanation.hint.empty()) std::swap(total, part);
  total.AddOccurrences(part);
  Explanation& first = total.explanation;
  const Explanation& second = part.explanation;
  if (second.hint.empty() || second.hint == first.hint) return;
  if (!absl::StrContains(first.message, second.message))
    absl::StrAppend(&first.message, "\n", second.message);
  // Two rewritings of one line cannot both be pasted. Their exact edits still add up.
  std::vector<Fix> fixes = second.further_fixes;
  fixes.insert(fixes.begin(), {second.hint, second.edit});
  for (const Fix& fix : fixes) {
    const bool rewrites_same_line =
        !fix.edit->insert && !first.edit->insert && fix.edit->line == first.edit->line;
    if (!rewrites_same_line && std::ranges::count(first.further_fixes, fix.hint, &Fix::hint) == 0)
      first.further_fixes.push_back(fix);
  }
  first.edits.insert(first.edits.end(), second.edits.begin(), second.edits.end());
}

}  // namespace

std::vector<Finding> FindAdvice(const CostTable& table, const AdviceContext& context) {
  const SiteTable& sites = context.sites;
  HostIndices host_indices;
  for (const auto& [expression, costs] : table) {
    if (costs.habits.host_indices > 0) host_indices[expression] = costs.host_index_places;
  }

  std::vector<std::pair<ExpressionId, Finding>> found;
  std::set<ExpressionId> covered;  // Causes that another expression's advice includes.
  for (const auto& [expression, own] : table) {
    auto diagnosis =
        expression == kNowhere ? std::nullopt : Diagnose(expression, own, host_indices, context);
    if (!diagnosis) continue;
    const Rule rule = diagnosis->rule;
    Costs costs = own;
    if (const auto cause = table.find(own.cause);
        DefinitionOf(rule).includes_cause && cause != table.end()) {
      covered.insert(own.cause);
      costs.Add(cause->second);
      costs.stalls.idle_after_ns = costs.stalls.idle_before_ns =
          own.stalls.idle_after_ns + cause->second.stalls.idle_after_ns;
    }
    Finding advice{rule, Action::kObserved, sites.SiteOf(expression), {}, diagnosis->count};
    SetCosts(costs, advice);
    if (IsHarmless(advice, costs.of(TransferKind::kSync), context.run_seconds)) continue;
    advice.explanation = std::move(diagnosis->explanation);
    if (own.cause != kNowhere) advice.explanation.origin = sites.SiteOf(own.cause);
    if (const Site* inside = sites.InsideOf(expression)) advice.explanation.inside = *inside;
    found.emplace_back(expression, std::move(advice));
  }

  std::map<std::pair<Site, Rule>, Finding> lines;
  for (auto& [expression, advice] : found) {
    if (!DefinitionOf(advice.rule).includes_cause && covered.contains(expression)) continue;
    const auto [line, added] = lines.try_emplace({advice.site, advice.rule}, advice);
    if (!added) Absorb(line->second, std::move(advice));
  }
  std::vector<Finding> ranked;
  ranked.reserve(lines.size());
  for (auto& [line, advice] : lines) ranked.push_back(std::move(advice));
  std::ranges::stable_sort(ranked, std::greater(), [](const Finding& advice) {
    return std::tuple(advice.Cost(), advice.bytes, advice.count);
  });
  return ranked;
}

}  // namespace devguard
