// built-on-host: a factory fills a tensor on the CPU, only for it to be uploaded.
#include "absl/strings/str_cat.h"
#include "guard/advice/advice_rule.h"

namespace devguard {
namespace {

void CountConstantUpload(const SeenTensorCopy& copy, const Counter& counter) {
  const Lineage& lineage = copy.lineage;
  if (lineage.kind == Lineage::kConstant && !lineage.uploaded && copy.host.pristine)
    counter.Add(Rule::kBuiltOnHost, {.cause = lineage.cause, .build_ns = lineage.build_ns});
}

Remedy CureBuiltOnHost(const Advice& /*advice*/, const CopyEvidence& evidence,
                       const std::string& /*cause*/) {
  const std::string message =
      "The tensor is filled on the CPU and then uploaded, on every step. Make it on the GPU.";
  const auto& factory = evidence.cause;
  if (!factory) return {message, "torch.zeros(shape, device=device)"};
  const bool chained = evidence.call && evidence.chained;
  return Rewritten(message, factory->excerpt, chained ? evidence.call->whole : factory->whole,
                   factory->Spell("device", factory->device));
}

}  // namespace

constexpr AdviceRule advice_rules::kBuiltOnHost = {
    .on_tensor_copy = CountConstantUpload,
    .predict_saving = SavingWithoutHostWork,
    .explain = CureBuiltOnHost,
};

}  // namespace devguard
