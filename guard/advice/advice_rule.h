// The interface of an advice rule: it counts a wasteful pattern, and predicts what the cure would
// save. The module of the same name in _devguard/cures words the cure. The hooks run on the thread
// that made the call, perhaps without the GIL.
#ifndef DEVGUARD_GUARD_ADVICE_ADVICE_RULE_H_
#define DEVGUARD_GUARD_ADVICE_ADVICE_RULE_H_

#include "absl/functional/function_ref.h"
#include "guard/abi/events.h"
#include "guard/abi/tensor_facts.h"
#include "guard/history/lineage.h"
#include "guard/policy/cure.h"
#include "guard/transfers/ledger.h"

namespace devguard {

// Rules stay quiet until their pattern has occurred this often.
inline constexpr int64_t kAdviceRepeats = 32;
// A copy up to this size is taken for a single number.
inline constexpr int64_t kOneElementBytes = 16;

// One occurrence of a rule's pattern.
struct Occurrence {
  int64_t count = 1;
  ExpressionId cause = kNowhere;  // The factory, cast or download that it goes back to.
  int64_t build_ns = 0;           // The host time that went into the tensor, if it was timed.
  int64_t wasted_bytes = 0;
};

// Where a rule counts: the ledger's row for the expression that is running.
struct Counter {
  // Counts nothing inside an allow() block for the rule.
  void Add(Rule rule, const Occurrence& occurrence = {}) const;

  // The rule's own memory of this expression. Several threads may use it at once.
  template <typename State>
  State& StateOf(Rule rule) const {
    std::atomic<Ledger::RuleState*>& slot = row.rule_states[AdviceIndex(rule)];
    Ledger::RuleState* state = slot.load(std::memory_order_acquire);
    if (state == nullptr) [[unlikely]] {
      auto* made = new State;
      if (slot.compare_exchange_strong(state, made)) return *made;
      delete made;
    }
    return static_cast<State&>(*state);
  }

  Ledger& ledger;
  Ledger::Row& row;
  const Caller& caller;
  RuleSet allowed;
};

// A sync, with what led up to it.
struct SeenSync {
  const TransferEvent& event;
  const TransferEvent* copy;  // The blocking copy that it ends, if any.
  bool protects_buffer;       // It waits for a non-blocking copy whose buffer the host will touch.
};

// A copy between a CPU tensor and a GPU, which the user's own line has asked for.
struct SeenTensorCopy {
  const TransferEvent& event;
  const TensorFacts& host;
  Lineage lineage;                      // Of an upload's source.
  absl::FunctionRef<bool()> is_pinned;  // Asks the driver, which is slow.
};

// The saving of a cure that removes host work as well as the stall.
int64_t SavingWithoutHostWork(const Costs& costs, int64_t build_ns);

// Every field is optional. on_copy and on_sync run for every transfer, so mark them hot.
struct AdviceRule {
  void (*on_copy)(const TransferEvent& copy, const SiteTable& sites,
                  const Counter& counter) = nullptr;
  void (*on_sync)(const SeenSync& sync, const Counter& counter) = nullptr;
  void (*on_tensor_copy)(const SeenTensorCopy& copy, const Counter& counter) = nullptr;
  // How many occurrences to report. By default, all that were counted.
  int64_t (*occurrences)(const Costs& costs) = nullptr;
  // In nanoseconds. By default, the GPU's idle time that the stalls have caused.
  int64_t (*predict_saving)(const Costs& costs, int64_t build_ns) = nullptr;
  // What the cure needs to know of the costs.
  Facts (*facts)(const Costs& costs) = nullptr;
  // The counts only raise a suspicion, so there is no advice without source to bear it out.
  bool needs_source = false;
  // The cure also removes the transfers of the cause, which then gets no advice of its own.
  bool includes_cause = false;
};

// Each of these is defined in the rule's own file.
namespace advice_rules {
#define DEVGUARD_DECLARATION(id, ...) extern const AdviceRule id;
DEVGUARD_ADVICE_RULES(DEVGUARD_DECLARATION)
#undef DEVGUARD_DECLARATION
}  // namespace advice_rules

// Calls visit(rule, definition) for each, in the table's order. This is not a loop, so that the
// compiler can drop the hooks that are absent and inline the others.
template <typename Visit>
[[gnu::always_inline]] inline void ForEachAdviceRule(const Visit& visit) {
#define DEVGUARD_VISIT(id, ...) visit(Rule::id, advice_rules::id);
  DEVGUARD_ADVICE_RULES(DEVGUARD_VISIT)
#undef DEVGUARD_VISIT
}

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ADVICE_ADVICE_RULE_H_
