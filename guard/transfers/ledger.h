// The running costs of each expression.
#ifndef DEVGUARD_GUARD_TRANSFERS_LEDGER_H_
#define DEVGUARD_GUARD_TRANSFERS_LEDGER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "guard/base/spin_lock.h"
#include "guard/transfers/costs.h"

namespace devguard {

// Thread-safe. Takes no other lock while it holds its own, so CUPTI callbacks may call it.
class Ledger {
 public:
  // What an advice rule remembers about one expression.
  struct RuleState {
    virtual ~RuleState() = default;
  };

  // Its address never changes.
  struct Row : ExpressionCosts {
    ~Row() {
      for (const auto& state : rule_states) delete state.load();
    }

    // Used without the lock, since a rule may take long, as in hashing a large upload.
    std::array<std::atomic<RuleState*>, std::size(kAdviceRules)> rule_states{};
    // Added without the lock, since the end of a wait is when the program can least spare time.
    std::atomic<int64_t> waited_ns = 0;
    std::atomic<int64_t> lost_ns = 0;
    std::atomic<int64_t> long_waits = 0;
    // For each kind of transfer, the step counter's operators at the latest one.
    std::array<uint32_t, kTransferKinds> operators{};
    uint32_t step = UINT32_MAX;  // The count of backward passes at the latest transfer.
    uint32_t marks = 0;          // How many there had been at its latest change.
  };

  // It gets the costs that each row had when the mark was set, just before that row next changes.
  // So a test's report costs no more for all the tests before it.
  using Mark = std::shared_ptr<CostTable>;
  Mark SetMark();

  template <typename Change>
  void Update(ExpressionId expression, const Change& change) {
    const std::lock_guard lock(mutex_);
    Recent& recent = recent_[expression % recent_.size()];
    if (recent.row == nullptr || recent.expression != expression) [[unlikely]]
      recent = {expression, FindRow(expression)};
    if (recent.row->marks != mark_count_) [[unlikely]]
      SaveForMarks(expression, *recent.row);
    change(*recent.row);
  }

  // With a mark, it has only what has been added since.
  CostTable Snapshot(const Mark& since = nullptr) const;

 private:
  struct Recent {
    ExpressionId expression = kNowhere;
    Row* row = nullptr;
  };

  [[gnu::noinline]] Row* FindRow(ExpressionId expression) { return &rows_[expression]; }

  void SaveForMarks(ExpressionId expression, Row& row);

  mutable SpinLock mutex_;
  uint32_t mark_count_ = 0;
  std::array<Recent, 32> recent_;  // A cache, since a training step has few lines that copy.
  absl::node_hash_map<ExpressionId, Row> rows_;
  std::vector<std::weak_ptr<CostTable>> marks_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_LEDGER_H_
