// Turns the counts in the ledger into advice, the most rewarding first.
#ifndef DEVGUARD_GUARD_ADVICE_RANKING_H_
#define DEVGUARD_GUARD_ADVICE_RANKING_H_

#include <optional>
#include <vector>

#include "guard/advice/advice_rule.h"

namespace devguard {

// At most one for each expression.
std::vector<Advice> FindAdvice(const CostTable& table);

Explanation ExplainAdvice(const Advice& advice, const CopyEvidence& evidence,
                          const std::optional<Site>& cause);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ADVICE_RANKING_H_
