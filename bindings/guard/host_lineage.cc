#include "bindings/guard/host_lineage.h"

#include <algorithm>

#include "guard/base/clock.h"

namespace devguard {

[[gnu::hot]] Lineage LineageOf(const Call& call, const KnownOperands& operands, PyObject* result,
                               const Place& place, ExpressionId expression) {
  Lineage lineage{call.hook().random ? Lineage::kData : Lineage::kConstant, 0, false, expression};
  for (const KnownOperand& operand : operands) {
    const Lineage& inherited = operand.lineage;
    lineage.build_ns = std::max(lineage.build_ns, inherited.build_ns);
    const bool is_first = &operand == operands.data();
    if (lineage.kind == Lineage::kDownloaded || call.hook().access == Hook::kNoData) continue;
    if (inherited.kind == Lineage::kDownloaded && !inherited.uploaded) {
      lineage = {Lineage::kDownloaded, 0, false, inherited.cause, lineage.build_ns};
    } else if (lineage.kind == Lineage::kConstant) {
      // With two factories behind it, mending one would not be enough.
      const bool constant = inherited.kind == Lineage::kConstant &&
                            (is_first || lineage.cause == inherited.cause) &&
                            torch.api.describe(Unwrap(operand.tensor)).pristine;
      lineage.kind = constant ? Lineage::kConstant : Lineage::kData;
      lineage.cause = inherited.cause;
    }
  }
  if (lineage.kind == Lineage::kConstant &&
      (operands.empty() || call.hook().access == Hook::kNoData) && !call.hook().is_constant_factory)
    lineage.kind = Lineage::kData;
  if (lineage.kind == Lineage::kData && operands.size() == 1 &&
      call.hook().access != Hook::kNoData && !call.hook().random) {
    const Lineage& inherited = operands.front().lineage;
    const uint8_t from = operands.front().place.element_bytes;
    const uint8_t to = place.element_bytes;
    const bool stays_wide = inherited.kind == Lineage::kWidened && to > inherited.narrow_bytes;
    if ((stays_wide || to > from) &&
        torch.api.describe(Unwrap(operands.front().tensor)).elements() ==
            torch.api.describe(Unwrap(result)).elements()) {
      lineage = {Lineage::kWidened, stays_wide ? inherited.narrow_bytes : from, false,
                 stays_wide ? inherited.cause : expression, stays_wide ? lineage.build_ns : 0};
    }
  }
  if (call.begin_ns != 0) lineage.build_ns += NowNs() - call.begin_ns;
  return lineage;
}

}  // namespace devguard
