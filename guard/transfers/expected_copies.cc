#include "guard/transfers/expected_copies.h"

namespace devguard {
namespace {

constexpr int kSpotBits = 25;
constexpr int kSizeBits = 38;

// Zero for a copy that cannot be expected.
uint64_t CopyKey(TransferKind kind, int64_t bytes) {
  if (kind > TransferKind::kDeviceToHost || bytes <= 0 || bytes >> kSizeBits != 0) return 0;
  return static_cast<uint64_t>(bytes) << 1 | static_cast<uint64_t>(kind);
}

}  // namespace

void ExpectedCopies::Add(TransferKind kind, int64_t bytes, ExpressionId expression) {
  const uint64_t key = CopyKey(kind, bytes);
  if (key != 0 && expression >> kSpotBits == 0)
    entries_[next_++ % entries_.size()] = key << kSpotBits | expression;
}

ExpressionId ExpectedCopies::Take(TransferKind kind, int64_t bytes) {
  const uint64_t key = CopyKey(kind, bytes);
  for (size_t age = 1, next = next_; key != 0 && age <= entries_.size(); ++age) {
    std::atomic<uint64_t>& slot = entries_[(next - age) % entries_.size()];
    uint64_t entry = slot;
    if (entry >> kSpotBits == key && slot.compare_exchange_strong(entry, 0))
      return static_cast<ExpressionId>(entry - (key << kSpotBits));
  }
  return kNowhere;
}

}  // namespace devguard
