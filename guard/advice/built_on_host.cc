// built-on-host: a factory fills a tensor on the CPU, only for it to be uploaded.
#include "guard/advice/advice_rule.h"

namespace devguard {
namespace {

void CountConstantUpload(const SeenTensorCopy& copy, const Counter& counter) {
  const Lineage& lineage = copy.lineage;
  if (lineage.kind == Lineage::kConstant && !lineage.uploaded && copy.host.pristine)
    counter.Add(Rule::kBuiltOnHost, {.cause = lineage.cause, .build_ns = lineage.build_ns});
}

// torch uploads a CPU index without a call that the hooks would see.
int64_t ConstantsAndIndices(const Costs& costs) {
  return std::max(costs.habits.of(Rule::kBuiltOnHost).count, costs.habits.host_indices);
}

}  // namespace

constexpr AdviceRule advice_rules::kBuiltOnHost = {
    .on_tensor_copy = CountConstantUpload,
    .occurrences = ConstantsAndIndices,
    .predict_saving = SavingWithoutHostWork,
};

}  // namespace devguard
