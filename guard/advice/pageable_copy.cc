// pageable-copy: a large copy uses host memory that is not pinned.
#include "guard/advice/advice_rule.h"

namespace devguard {
namespace {

constexpr int64_t kLargeCopyBytes = 1'000'000;

void CountPageableCopy(const SeenTensorCopy& copy, const Counter& counter) {
  if (copy.event.bytes >= kLargeCopyBytes && !copy.is_pinned()) counter.Add(Rule::kPageableCopy);
}

Facts DirectionOf(const Costs& costs) {
  return {{"downloads", costs.of(TransferKind::kDeviceToHost).count > 0}};
}

}  // namespace

constexpr AdviceRule advice_rules::kPageableCopy = {
    .on_tensor_copy = CountPageableCopy,
    .facts = DirectionOf,
};

}  // namespace devguard
