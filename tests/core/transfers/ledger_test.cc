#include "guard/transfers/ledger.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

void AddBytes(Ledger& ledger, ExpressionId expression, int64_t bytes) {
  ledger.Update(expression,
                [&](Ledger::Row& row) { row.of(TransferKind::kHostToDevice).bytes += bytes; });
}

int64_t BytesAt(const CostTable& table, ExpressionId expression) {
  return table.at(expression).of(TransferKind::kHostToDevice).bytes;
}

TEST(Ledger, EachMarkGetsOnlyWhatHasComeSince) {
  Ledger ledger;
  AddBytes(ledger, 1, 1);
  AddBytes(ledger, 2, 2);
  const Ledger::Mark outer = ledger.SetMark();
  AddBytes(ledger, 1, 10);
  const Ledger::Mark inner = ledger.SetMark();
  AddBytes(ledger, 1, 100);
  AddBytes(ledger, 1, 100);
  AddBytes(ledger, 3, 300);

  EXPECT_EQ(BytesAt(ledger.Snapshot(), 1), 211);
  EXPECT_EQ(BytesAt(ledger.Snapshot(outer), 1), 210);
  EXPECT_EQ(BytesAt(ledger.Snapshot(inner), 1), 200);
  EXPECT_EQ(BytesAt(ledger.Snapshot(outer), 3), 300);
  EXPECT_FALSE(ledger.Snapshot(outer).contains(2));
}

}  // namespace
}  // namespace devguard
