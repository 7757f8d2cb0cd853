#include "guard/advice/advice_rule.h"

#include <algorithm>

namespace devguard {

[[gnu::hot]] void Counter::Add(Rule rule, const Occurrence& occurrence) const {
  const int64_t count = Has(allowed, rule) ? 0 : occurrence.count;
  ledger.Update(caller.expression, [&](Ledger::Row& locked) {
    Costs::Habits& habits = locked.habits;
    habits.of(rule).count += count;
    habits.of(rule).wasted_bytes += count * occurrence.wasted_bytes;
    if (occurrence.cause == kNowhere) return;
    locked.cause = occurrence.cause;
    habits.with_cause += count;
    habits.timed_builds += occurrence.build_ns > 0 ? 1 : 0;
    habits.build_ns += occurrence.build_ns;
  });
}

int64_t SavingWithoutHostWork(const Costs& costs, int64_t build_ns) {
  // Less host work only helps as far as the GPU was waiting for it.
  const Costs::Stalls& stalls = costs.stalls;
  const int64_t spare = std::max(stalls.idle_before_ns, stalls.idle_after_ns) + stalls.copy_ns;
  return std::min(costs.blocked_ns() + build_ns, spare);
}

}  // namespace devguard
