#include "guard/rules/device_assert.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

using Kind = CheckedCall::Kind;

bool MentionsAny(absl::string_view text, std::initializer_list<absl::string_view> words) {
  return absl::c_any_of(words,
                        [&](absl::string_view word) { return absl::StrContains(text, word); });
}

// Where the user's own line has the values, if it is known to hand them to the operator unchanged.
Facts PlaceOfValues(const CheckedUse& use) {
  const Kind kind = use.demand.call->kind;
  if (kind == Kind::kSubscript)
    return use.caller.direct ? Facts{{"item", int64_t{use.demand.item}}} : Facts{};
  const bool is_loss = kind == Kind::kClassLoss || kind == Kind::kBinaryLoss;
  // torch's losses and embeddings pass their arguments on as they are. Other code may not.
  const bool is_passed_on = !use.caller.through_library && (is_loss || kind == Kind::kEmbedding);
  if (kind == Kind::kEmbeddingBag || !(use.caller.direct || is_passed_on)) return {};
  // F.embedding takes the indices first.
  const int64_t argument =
      kind == Kind::kEmbedding ? (use.caller.direct ? 1 : 0) : use.demand.argument;
  const bool is_input = kind == Kind::kEmbedding || argument == 0;
  return {{"argument", argument},
          {"keyword", std::string(is_input  ? "input"
                                  : is_loss ? "target"
                                            : "index")},
          {"is_method", use.caller.direct && use.is_method}};
}

std::string SpellPosition(const CheckedUse& use, Whole position) {
  std::vector<int64_t> indices(use.tensor.dims);
  for (int i = use.tensor.dims - 1; i >= 0; --i) {
    const int64_t size = (use.repeated_dims >> i & 1) != 0 ? 1 : use.tensor.sizes[i];
    indices[i] = position % size;
    position /= size;
  }
  return indices.empty() ? "" : absl::StrCat("[", absl::StrJoin(indices, ", "), "]");
}

std::string SpellValue(const CheckedUse& use, const Sighting& sighting) {
  if (use.type == ElementType::kInt64) return absl::StrCat(sighting.exact);
  if (IsInteger(use.type)) return absl::StrCat(static_cast<int64_t>(sighting.value));
  if (std::isnan(sighting.value)) return "NaN";
  // A sum that has rounded to just above 1 must not read as 1.
  const std::string brief = absl::StrFormat("%.6g", sighting.value);
  return brief == "1" ? absl::StrFormat("%.17g", sighting.value) : brief;
}

const char* RoleOf(const Demand& demand) {
  switch (demand.call->kind) {
    case Kind::kClassLoss:
    case Kind::kOneHot:
      return "labels";
    case Kind::kBinaryLoss:
      return demand.argument == 0 ? "probabilities" : "targets";
    case Kind::kProbability:
    case Kind::kWeights:
      return "probabilities";
    default:
      return "indices";
  }
}

std::string DescribeLimit(const Demand& demand, const std::string& indexed) {
  const std::string range =
      absl::StrFormat(" (%d to %d)", static_cast<int64_t>(demand.bounds.lowest), demand.size - 1);
  const std::string tensor = indexed.empty() ? "the indexed tensor" : indexed;
  const std::string classes =
      absl::StrCat(demand.size, demand.size == 1 ? " class" : " classes", range);
  switch (demand.call->kind) {
    case Kind::kEmbedding:
    case Kind::kEmbeddingBag:
      return absl::StrCat("the embedding has ", Plural(demand.size, "row"), range);
    case Kind::kClassLoss:
      return absl::StrCat(indexed.empty() ? "the loss's input" : indexed, " has ", classes);
    case Kind::kOneHot:
      return demand.size < 0 ? "a class cannot be negative" : "one_hot was told of " + classes;
    case Kind::kFlat:
      return absl::StrCat(tensor, " has ", Plural(demand.size, "element"), range);
    case Kind::kUnpool:
      return absl::StrCat("the output has ", Plural(demand.size, "place"), range);
    case Kind::kBinaryLoss:
    case Kind::kProbability:
      return absl::StrCat(demand.call->name, " takes only values from 0 to 1");
    case Kind::kWeights:
      return absl::StrCat(demand.call->name, " takes only finite values from 0 up");
    default:
      return absl::StrCat(tensor, " has size ", demand.size, " in dimension ", demand.dim, range);
  }
}

// These two return the advice, and put into `facts` which edit would follow it.
std::string CureForLabel(const CheckedUse& use, double value, Facts& facts) {
  const Demand& demand = use.demand;
  constexpr double kVoidLabel = 255;
  constexpr double kDefaultIgnored = -100;
  const bool looks_void =
      value < 0 || (value == kVoidLabel && static_cast<double>(demand.size) < kVoidLabel);
  if (demand.size == 1 && demand.call->kind == Kind::kClassLoss)
    return "With one output for two classes, use BCEWithLogitsLoss.";
  if (!looks_void && use.caller.through_library)
    return "The model has too few classes, as set by num_labels for example, or the labels do not "
           "count from 0.";
  if (!looks_void) {
    return value == static_cast<double>(demand.size)
               ? "Labels count from 0. If these count from 1, subtract 1. Otherwise there is one "
                 "class too few."
               : "There are more classes than that, or the labels are not numbered from 0 without "
                 "gaps.";
  }
  if (!demand.bounds.has_ignored) return "";
  const auto label = static_cast<int64_t>(value);
  const std::string skip = absl::StrFormat("If %d marks what has no label, ", label);
  if (demand.size == 2)
    return absl::StrFormat(
        "If %d stands for one of the two classes, map the labels to 0 and 1. If it marks what has "
        "no label, use ignore_index.",
        label);
  if (demand.bounds.ignored != kDefaultIgnored || use.has_other_bad_labels ||
      use.caller.through_library)
    return absl::StrCat(skip, "replace it by ", demand.bounds.ignored,
                        ", the one label that this loss skips.");
  facts["ignore_index"] = label;
  return absl::StrCat(skip, "give the loss ignore_index=", label, ".");
}

std::string CureForProbability(const CheckedUse& use, double value, Facts& facts) {
  if (!std::isfinite(value))
    return "An earlier step has overflowed or divided by zero, or every score of a softmax was "
           "masked.";
  if (use.demand.call->kind == Kind::kWeights)
    return "If these are raw scores, apply softmax first.";
  if (use.demand.call->kind != Kind::kBinaryLoss) return "";
  constexpr double kRounding = 1e-3;
  if (value > -kRounding && value < 1 + kRounding)
    return "It is only just outside, so clamp it to that range.";
  if (use.demand.argument != 0)
    return "Bring the targets into that range, as for masks of 0 and 255.";
  facts["wants_logits"] = !use.caller.through_library;
  return "If these are raw scores, use a loss with logits, such as BCEWithLogitsLoss.";
}

std::string CureFor(const CheckedUse& use, double value, Facts& facts) {
  switch (use.demand.call->kind) {
    case Kind::kEmbedding:
    case Kind::kEmbeddingBag:
      // The advice depends on which of a model's embeddings it is.
      facts["bad_id"] = static_cast<int64_t>(value);
      facts["through_library"] = bool{use.caller.through_library};
      return "";
    case Kind::kClassLoss:
    case Kind::kOneHot:
      return CureForLabel(use, value, facts);
    case Kind::kBinaryLoss:
    case Kind::kProbability:
    case Kind::kWeights:
      return CureForProbability(use, value, facts);
    default:
      return "";
  }
}

}  // namespace

Explanation ExplainBadValue(const CheckedUse& use, const Sighting& sighting, const SiteTable& sites,
                            absl::FunctionRef<Cure(const Facts& facts)> find_cure) {
  Facts facts = PlaceOfValues(use);
  std::string advice = CureFor(use, sighting.value, facts);
  const Cure cure = find_cure(facts);
  Explanation explanation = cure.explanation;
  if (advice.empty()) advice = explanation.message;
  const std::string name = cure.Name("values");
  const std::string position = SpellPosition(use, sighting.first);
  const std::string value = SpellValue(use, sighting);
  std::string& message = explanation.message;
  message = !name.empty()
                ? absl::StrCat(name, position, " is ", value)
                : absl::StrCat("The ", RoleOf(use.demand), " (", Describe(use.tensor), ") hold ",
                               value, position.empty() ? "" : " at ", position);
  absl::StrAppend(&message, ", but ", DescribeLimit(use.demand, cure.Name("indexed")), ".");
  if (const std::string keyword = cure.Name("keyword", name); keyword != name)
    absl::StrAppend(&message, " It was passed as ", keyword, "=.");
  if (const std::string input = cure.Name("input"); !input.empty()) {
    absl::StrAppend(&message, " Of this call's arguments, ", input, " holds that value.");
  } else if (use.made != kNowhere) {
    const Site& made = explanation.origin.emplace(sites.SiteOf(use.made));
    absl::StrAppend(&message, use.was_uploaded ? " It was uploaded at " : " It was made at ",
                    FileAndLine(made.file, made.line), ".");
  }
  if (const Site* inside = sites.InsideOf(use.caller.expression)) {
    explanation.inside = *inside;
    if (use.caller.through_library)
      absl::StrAppend(&message, "\nThe call is in ", FileAndLine(inside->file, inside->line), ".");
  }
  if (!advice.empty()) absl::StrAppend(&message, "\n", advice);
  return explanation;
}

absl::string_view FatalErrorIn(absl::string_view text) {
  constexpr std::pair<const char*, const char*> kErrors[] = {
      {"device-side assert triggered", "A kernel has failed an assert"},
      {"illegal memory access", "A kernel has touched memory that it may not"},
      {"misaligned address", "A kernel has used a misaligned address"},
      {"an illegal instruction was encountered", "A kernel has run an illegal instruction"},
      {"unspecified launch failure", "A kernel has failed"}};
  for (const auto& [words, meaning] : kErrors) {
    if (absl::StrContains(text, words)) return meaning;
  }
  return "";
}

bool MayHideFatalError(absl::string_view text) {
  return MentionsAny(text, {"CUBLAS_STATUS_", "CUDNN_STATUS_", "cuDNN error",
                            "unable to find an engine", "CUSOLVER_STATUS_", "CUFFT_"});
}

Explanation ExplainDeadContext(absl::string_view error, const std::vector<Candidate>& candidates,
                               size_t left_out) {
  constexpr const char* kKinds[] = {" (replays a CUDA graph)", " (runs compiled code)",
                                    " (hands a GPU pointer to other code)", ""};
  const absl::string_view what = FatalErrorIn(error);
  Explanation explanation;
  std::string& message = explanation.message;
  message = absl::StrCat(what.empty() ? "A kernel has failed" : what,
                         ". CUDA reports that late, so the cause may lie before this line.");
  if (!candidates.empty())
    message += "\nCandidates, which gave the GPU work since the last clean sync:";
  for (const Candidate& candidate : candidates) {
    absl::StrAppend(&message, "\n  ", FileAndLine(candidate.site.file, candidate.site.line),
                    kKinds[static_cast<int>(candidate.kind)], candidate.source.empty() ? "" : "  ",
                    candidate.source);
  }
  if (left_out > 0) absl::StrAppend(&message, "\n  and ", left_out, " more");
  message += "\nWith CUDA_LAUNCH_BLOCKING=1, the next run stops at the kernel itself.";
  return explanation;
}

}  // namespace devguard
