// Turns the counts in the ledger into advice, the most rewarding first.
#ifndef DEVGUARD_GUARD_ADVICE_RANKING_H_
#define DEVGUARD_GUARD_ADVICE_RANKING_H_

#include <map>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "guard/advice/advice_rule.h"

namespace devguard {

// Each subscript that has had an index on the host, with its host_index_places.
using HostIndices = std::map<ExpressionId, uint32_t>;

// An expression whose pattern has occurred often enough.
struct Habit {
  Rule rule;
  ExpressionId expression;
  ExpressionId cause;               // The factory, cast or download that it goes back to.
  const HostIndices* host_indices;  // Null unless the expression is one of them.
  Facts facts;
};

struct AdviceContext {
  const SiteTable& sites;
  double run_seconds;
  absl::FunctionRef<bool(Rule rule, const Site& site)> is_wanted;
  // Nothing if the source shows that the program needs the transfer, or that the rule is mistaken.
  // Without a message if there is no source.
  absl::FunctionRef<std::optional<Cure>(const Habit& habit)> find_cure;
};

// At most one finding for each line and rule.
std::vector<Finding> FindAdvice(const CostTable& table, const AdviceContext& context);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ADVICE_RANKING_H_
