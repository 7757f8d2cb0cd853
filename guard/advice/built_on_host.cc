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

// torch uploads a CPU index without a call that the hooks would see.
int64_t ConstantsAndIndices(const Costs& costs) {
  return std::max(costs.habits.of(Rule::kBuiltOnHost).count, costs.habits.host_indices);
}

std::optional<Remedy> CureHostRange(const AdviceEvidence& evidence) {
  if (!evidence.index || !evidence.index->arange) return std::nullopt;
  const SourceCall& range = *evidence.index->arange;
  Remedy remedy{"The index is counted out on the CPU and then uploaded. Make it on the GPU."};
  if (evidence.torch.empty()) return remedy;
  // numpy's arange takes the same positional arguments.
  const std::string arguments =
      range.Spell("device", evidence.index->device).substr(range.callee.end - range.whole.begin);
  remedy.fixes = {
      Rewrite(range.excerpt, range.whole, absl::StrCat(evidence.torch, ".arange", arguments))};
  return remedy;
}

std::optional<Remedy> CureBuiltOnHost(const Habit& habit) {
  const AdviceEvidence& evidence = habit.evidence;
  if (habit.costs.habits.host_indices > 0) return CureHostRange(evidence);
  Remedy remedy{
      "The tensor is filled on the CPU and then uploaded, on every step. Make it on the GPU."};
  const UploadEvidence& upload = evidence.upload;
  const auto& factory = upload.cause;
  // Made on the GPU, a tensor that requires grad would become a leaf.
  if (!factory || !factory->Keyword("requires_grad").empty() || factory->device.empty() ||
      !upload.feeds_only_upload)
    return remedy;
  const bool chained = evidence.call && upload.chained;
  remedy.fixes = {Rewrite(factory->excerpt, chained ? evidence.call->whole : factory->whole,
                          factory->Spell("device", factory->device))};
  return remedy;
}

}  // namespace

constexpr AdviceRule advice_rules::kBuiltOnHost = {
    .on_tensor_copy = CountConstantUpload,
    .occurrences = ConstantsAndIndices,
    .predict_saving = SavingWithoutHostWork,
    .explain = CureBuiltOnHost,
};

}  // namespace devguard
