// Turns the counts in the ledger into advice, the most rewarding first.
#ifndef DEVGUARD_GUARD_ADVICE_RANKING_H_
#define DEVGUARD_GUARD_ADVICE_RANKING_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "guard/advice/advice_rule.h"

namespace devguard {

struct AdviceContext {
  const SiteTable& sites;
  double run_seconds;
  absl::FunctionRef<bool(Rule rule, const Site& site)> is_wanted;
  absl::FunctionRef<AdviceEvidence(const EvidenceQuery& query)> collect_evidence;
  absl::FunctionRef<void(Rule rule, const Site& site, Explanation& explanation)> add_edits;
};

// At most one finding for each line and rule.
std::vector<Finding> FindAdvice(const CostTable& table, const AdviceContext& context);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ADVICE_RANKING_H_
