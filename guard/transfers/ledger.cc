#include "guard/transfers/ledger.h"

namespace devguard {
namespace {

ExpressionCosts CostsOfRow(const Ledger::Row& row) {
  ExpressionCosts costs = static_cast<const ExpressionCosts&>(row);
  Costs::Transfers& syncs = costs.of(TransferKind::kSync);
  syncs.blocked_ns += row.waited_ns;
  syncs.lost_ns += row.lost_ns;
  syncs.long_waits += row.long_waits;
  return costs;
}

}  // namespace

Ledger::Mark Ledger::SetMark() {
  Mark mark = std::make_shared<CostTable>();
  const std::lock_guard lock(mutex_);
  std::erase_if(marks_, [](const auto& old) { return old.expired(); });
  marks_.push_back(mark);
  ++mark_count_;
  return mark;
}

void Ledger::SaveForMarks(ExpressionId expression, Row& row) {
  for (const auto& weak : marks_) {
    if (const Mark mark = weak.lock()) mark->try_emplace(expression, CostsOfRow(row));
  }
  row.marks = mark_count_;
}

CostTable Ledger::Snapshot(const Mark& since) const {
  CostTable table;
  const std::lock_guard lock(mutex_);
  if (since == nullptr) {
    for (const auto& [expression, row] : rows_) table[expression] = CostsOfRow(row);
    return table;
  }
  for (const auto& [expression, before] : *since)
    (table[expression] = CostsOfRow(rows_.at(expression))).Add(before, -1);
  return table;
}

}  // namespace devguard
