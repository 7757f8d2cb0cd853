// widened-upload: data is cast to a wider type on the CPU, and then uploaded.
#include <algorithm>

#include "guard/advice/advice_rule.h"

namespace devguard {
namespace {

constexpr int64_t kSmallestWidenedBytes = 4096;

void CountWidenedUpload(const SeenTensorCopy& copy, const Counter& counter) {
  const int64_t sent = copy.event.bytes;
  Lineage lineage = copy.lineage;
  // A blocking .to(device, dtype) casts on the host.
  if (lineage.kind == Lineage::kData && sent > copy.host.bytes &&
      copy.event.kind == TransferKind::kHostToDevice)
    lineage = {Lineage::kWidened, copy.host.place.element_bytes, false, counter.caller.expression};
  if (lineage.kind != Lineage::kWidened || lineage.uploaded || sent < kSmallestWidenedBytes) return;
  counter.Add(Rule::kWidenedUpload,
              {.cause = lineage.cause,
               .build_ns = lineage.build_ns,
               .wasted_bytes = sent - copy.host.elements() * lineage.narrow_bytes});
}

// The sync stays. The cast goes, and so does part of the copy.
int64_t SavingOfNarrowUpload(const Costs& costs, int64_t build_ns) {
  const double share = static_cast<double>(costs.habits.of(Rule::kWidenedUpload).wasted_bytes) /
                       static_cast<double>(costs.of(TransferKind::kHostToDevice).bytes);
  const auto copying = static_cast<double>(costs.blocked_ns() - costs.stalls.kernel_wait_ns);
  return std::min(build_ns, costs.stalls.idle_before_ns) + static_cast<int64_t>(share * copying);
}

}  // namespace

constexpr AdviceRule advice_rules::kWidenedUpload = {
    .on_tensor_copy = CountWidenedUpload,
    .predict_saving = SavingOfNarrowUpload,
};

}  // namespace devguard
