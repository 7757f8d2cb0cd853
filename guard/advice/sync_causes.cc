#include "guard/advice/sync_causes.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace devguard {
namespace {

using Fixes = std::vector<Fix>;

bool IsOneOf(absl::string_view name, absl::string_view names) {
  return std::ranges::count(std::vector<absl::string_view>(absl::StrSplit(names, ' ')), name) > 0;
}

// A keyword that the user has set, or that may hide in **kwargs, is left alone.
Fixes AddKeyword(const std::optional<SourceCall>& call, const std::string& keyword,
                 const std::string& value) {
  if (!call || !call->Keyword(keyword).empty() || !call->Keyword("**").empty()) return {};
  return {SetKeyword(*call, keyword, value)};
}

// One line reaches every distribution, also those that others make inside themselves.
Fixes SkipDistributionChecks(const AdviceEvidence& evidence) {
  const LibraryEvidence& library = evidence.library;
  for (const auto& call : {evidence.call, library.constructor}) {
    if (call && call->Keyword("validate_args") == "True") return {};
  }
  if (!library.after_imports) return {};
  return {{absl::StrCat(library.imports_torch ? "" : "import torch\n",
                        "torch.distributions.Distribution.set_default_validate_args(False)"),
           library.after_imports->InsertBefore()}};
}

Fixes SampleByReparameterizing(const AdviceEvidence& evidence) {
  const auto& call = evidence.call;
  const auto& made = evidence.library.constructor;
  if (!call || call->function != "sample" || !made ||
      !IsOneOf(made->function, "Normal LogNormal Independent"))
    return {};
  std::string text = call->excerpt.Text(call->whole);
  text.insert(call->callee.end - call->whole.begin - call->function.size(), "r");
  return {Rewrite(call->excerpt, call->whole, text + ".detach()")};
}

Fixes DeclareCausalMask(const AdviceEvidence& evidence) {
  const auto& call = evidence.call;
  if (!call || !evidence.library.has_causal_mask) return {};
  if (!call->Keyword("tgt_mask").empty()) return AddKeyword(call, "tgt_is_causal", "True");
  if (!call->Keyword("src_mask").empty()) return AddKeyword(call, "src_is_causal", "True");
  // Of torch's transformers, only the encoder takes its mask second.
  const bool is_encoder =
      !call->Keyword("mask").empty() || std::ranges::count(call->keywords, "") == 2;
  return is_encoder ? AddKeyword(call, "is_causal", "True") : Fixes{};
}

Fixes MoveStepCountersBack(const AdviceEvidence& evidence) {
  const auto& call = evidence.call;
  const LibraryEvidence& library = evidence.library;
  // GradScaler.step() takes the optimizer as its argument.
  if (!call || call->function != "step" || !call->receiver || !call->arguments.empty() ||
      !library.before)
    return {};
  return {{absl::StrFormat("for %1$s in %2$s.state.values():\n"
                           "    %1$s[\"step\"] = %1$s[\"step\"].cpu()",
                           library.spare_name, call->excerpt.Receiver(*call->receiver)),
           library.before->InsertBefore()}};
}

Fixes FuseOptimizer(const AdviceEvidence& evidence) {
  const auto& optimizer = evidence.library.named_call;
  if (!optimizer || !optimizer->Keyword("foreach").empty()) return {};
  return AddKeyword(optimizer, "fused", "True");
}

Fixes SkipLinearAlgebraCheck(const AdviceEvidence& evidence) {
  const SourceCall& call = *evidence.call;
  if (!absl::EndsWith(call.excerpt.Text(call.callee), "linalg." + call.function)) return {};
  std::string text = call.excerpt.Text(call.whole);
  text.insert(call.callee.end - call.whole.begin, "_ex");
  return {Rewrite(call.excerpt, call.whole, text + "[0]")};
}

Fixes MultiplyByAlpha(const AdviceEvidence& evidence) {
  const SourceCall& call = *evidence.call;
  const size_t count = call.arguments.size();
  if (count < 2 || call.keywords[count - 1] != "alpha" || !call.keywords[count - 2].empty())
    return {};
  const Piece& term = call.arguments[count - 2];
  const Piece& alpha = call.arguments[count - 1];
  // Parentheses or a comment between the two would be cut in half.
  if (call.excerpt.Text({term.end, alpha.begin}).find_first_of("()#") != std::string::npos)
    return {};
  return {Rewrite(call.excerpt, {term.begin, alpha.end},
                  absl::StrCat(call.excerpt.Receiver(term), " * ", call.excerpt.Receiver(alpha)))};
}

Fixes SkipLossFilter(const AdviceEvidence& evidence) {
  return AddKeyword(evidence.library.named_call, "logging_nan_inf_filter", "False");
}

Fixes UploadBatchesWithoutBlocking(const AdviceEvidence& evidence) {
  return AddKeyword(evidence.library.named_call, "accelerator_config", R"({"non_blocking": True})");
}

Fixes SkipMetricChecks(const AdviceEvidence& evidence) {
  // Only the classification metrics take the keyword, and they are told their task.
  const auto& metric = evidence.library.constructor;
  const bool classifies =
      metric && (!metric->Keyword("task").empty() || absl::StartsWith(metric->function, "Binary") ||
                 absl::StartsWith(metric->function, "Multiclass") ||
                 absl::StartsWith(metric->function, "Multilabel"));
  return classifies ? AddKeyword(metric, "validate_args", "False") : Fixes{};
}

// tests/python/rules/test_sync_causes.py runs each row against the real library.
constexpr SyncCause kCauses[] = {
    {.file = "/torch/distributions/distribution.py",
     .message = "torch.distributions checks its arguments, and the host waits for each verdict.\n"
                "Once the program works, validate_args=False spares it the checks.",
     .cure = SkipDistributionChecks},
    {.file = "/torch/distributions/normal.py",
     .functions = "sample",
     .message =
         "Normal.sample() makes the host wait while it checks that no deviation is "
         "negative.\nrsample() does not, but gives the wider type of the mean and the deviation.",
     .cure = SampleByReparameterizing},
    {.file = "/torch/nn/modules/transformer.py",
     .functions = "_detect_is_causal_mask",
     .message = "The transformer makes the host wait while it tests whether the mask is causal.\n"
                "Tell it, with is_causal, or tgt_is_causal for a decoder.",
     .cure = DeclareCausalMask},
    {.file = "/torch/optim/optimizer.py",
     .functions = "_get_value",
     .message = "The optimizer's step counters are on the GPU, and it reads each of them back.\n"
                "They belong on the CPU, unless the optimizer is fused or capturable.",
     .cure = MoveStepCountersBack},
    {.file = "/torch/amp/grad_scaler.py",
     .text = "found_inf",
     .message = "GradScaler makes the host wait to learn whether a gradient has overflowed.\n"
                "An optimizer with fused=True decides that on the GPU.",
     .cure = FuseOptimizer,
     .named_calls = "Adam AdamW SGD"},
    {.file = "/torch/amp/grad_scaler.py",
     .functions = "get_scale",
     .message = "get_scale() makes the host wait for the scale. Read it less often."},
    {.file = "/torch/nn/modules/batchnorm.py",
     .text = "num_batches_tracked",
     .message = "With momentum=None, batch norm makes the host wait for its count of batches."},
    {.file = "/torch/nn/functional.py",
     .functions = "gaussian_nll_loss",
     .message = "gaussian_nll_loss makes the host wait while it checks that no variance is "
                "negative."},
    {.file = "/torch/nn/utils/rnn.py",
     .text = "sorted_indices",
     .message = "With enforce_sorted=False, the order of the batch travels between host and GPU.\n"
                "A batch that is sorted by length needs none."},
    {.file = "/torch/cuda/memory.py",
     .functions = "empty_cache",
     .message = "empty_cache() makes the host wait, and the next step allocates the memory again.\n"
                "torch reuses its cache by itself, so only another process needs this."},
    {.file = "/torch/functional.py",
     .functions = "_unique_impl _unique_consecutive_impl",
     .message = "The host waits while the GPU counts the distinct values, which set the result's "
                "size."},
    {.file = "/transformers/trainer.py",
     .text = "torch.isnan(",
     .message =
         "Trainer makes the host wait on every step, to keep losses that are NaN out of its log.\n"
         "With logging_nan_inf_filter=False it does not, but NaN can then reach eval_loss too.",
     .cure = SkipLossFilter,
     .named_calls = "TrainingArguments Seq2SeqTrainingArguments"},
    {.file = "/accelerate/utils/operations.py",
     .functions = "send_to_device",
     .message = "accelerate makes the host wait for the upload of each batch.\n"
                "With non_blocking=True in its configuration, and pinned batches, it does not.",
     .cure = UploadBatchesWithoutBlocking,
     .named_calls = "TrainingArguments Seq2SeqTrainingArguments"},
    {.file = "/torchmetrics/functional/classification/",
     .text = "unique",
     .message = "The metric checks its inputs, and the host waits for each verdict.\n"
                "Once the program works, validate_args=False spares it the checks.",
     .cure = SkipMetricChecks},
    {.file = "/utilities/apply_func.py",
     .functions = "to_item",
     .message = "Lightning makes the host wait for each logged value that it shows.\n"
                "With prog_bar=True it does so on every step, unless on_step=False."},
    {.file = "/core/module.py",
     .functions = "__to_tensor",
     .message = "Lightning uploads each Python number that is logged, and waits for that.\n"
                "Log the tensor itself, without .item()."},

    {.functions = "nonzero argwhere masked_select",
     .message = "The host waits while the GPU counts the hits, which set the result's size.\n"
                "torch.where(mask, a, b) and torch.nonzero_static() keep a fixed size."},
    {.functions = "add add_ sub sub_",
     .message =
         "alpha= takes a number, so the host waits to read the GPU tensor that it is given.\n"
         "Multiplying by that tensor does not.",
     .cure = MultiplyByAlpha},
    {.functions = "addcmul addcmul_ addcdiv addcdiv_",
     .message =
         "value= takes a number, so the host waits to read the GPU tensor that it is given.\n"
         "Multiplying by that tensor does not."},
    {.functions = "repeat_interleave",
     .message = "The host waits while the GPU adds up the repeats. With output_size= it does not."},
    {.functions = "one_hot",
     .message = "The host waits for the largest class. With num_classes= it does not."},
    {.functions = "bincount",
     .message = "The host waits for the largest value, which sets the result's size. index_add_() "
                "counts into a fixed size."},
    {.functions = "normal",
     .message = "torch.normal() makes the host wait while it checks that no deviation is "
                "negative.\nmean + std * torch.randn_like(std) does not."},
    {.functions = "inv solve cholesky",
     .message = "The host waits to learn whether the factorization has failed. The function's _ex "
                "variant does not.",
     .cure = SkipLinearAlgebraCheck},
};

// Python 3.11 books a condition of several lines on its `if (`.
std::string TextOfLine(const Site& site) {
  constexpr int kMaxFurtherLines = 3;
  std::ifstream file(site.file);
  std::string text;
  for (int line = 0; line < site.line; ++line) {
    if (!std::getline(file, text)) return "";
  }
  const int further = absl::EndsWith(text, "if (") ? kMaxFurtherLines : 0;
  std::string more;
  for (int line = 0; line < further && std::getline(file, more); ++line) text += more;
  return text;
}

bool Matches(const SyncCause& cause, const Site& frame) {
  return *cause.file != '\0' && absl::StrContains(frame.file, cause.file) &&
         (*cause.functions == '\0' || IsOneOf(frame.function, cause.functions)) &&
         (*cause.text == '\0' || absl::StrContains(TextOfLine(frame), cause.text));
}

}  // namespace

const SyncCause* FindSyncCause(const SiteTable& sites, ExpressionId expression) {
  const Expression& variant = sites.expression(expression);
  // A library's own row comes first. Its user cannot reach the call of torch beneath it.
  const ExpressionId frame = variant.library != kNowhere ? variant.library : variant.innermost;
  for (const SyncCause& cause : kCauses) {
    if (frame != kNowhere && Matches(cause, sites.SiteOf(frame))) return &cause;
  }
  // The default for distributions is the exception, since it holds for the whole process.
  const SyncCause& distributions = kCauses[0];
  return Matches(distributions, sites.SiteOf(variant.innermost)) ? &distributions : nullptr;
}

const SyncCause* FindSyncCause(absl::string_view function) {
  for (const SyncCause& cause : kCauses) {
    if (*cause.file == '\0' && IsOneOf(function, cause.functions)) return &cause;
  }
  return nullptr;
}

}  // namespace devguard
