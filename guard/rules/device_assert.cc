#include "guard/rules/device_assert.h"

#include <algorithm>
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

// How the user's own line spells the call's tensors, as far as the source proves it.
class OperandNames {
 public:
  OperandNames(const CheckedUse& use, const AssertEvidence& evidence)
      : use_(use), evidence_(evidence) {}

  std::string Values() const {
    const Kind kind = use_.demand.call->kind;
    std::string text;
    if (kind == Kind::kSubscript) {
      text = OfSubscript(1 + use_.demand.item);
    } else if (kind == Kind::kEmbedding) {
      text = OfArgument(use_.caller.direct ? 1 : 0, "input");  // F.embedding takes them first.
    } else if (kind != Kind::kEmbeddingBag) {                  // That one flattens them.
      const bool is_loss = kind == Kind::kClassLoss || kind == Kind::kBinaryLoss;
      text = OfArgument(use_.demand.argument, use_.demand.argument == 0 ? "input"
                                              : is_loss                 ? "target"
                                                                        : "index");
    }
    return text.empty() ? evidence_.name : text;
  }

  std::string Indexed() const {
    return use_.demand.call->kind == Kind::kSubscript ? OfSubscript(0) : OfArgument(0, "input");
  }

 private:
  std::string OfSubscript(size_t index) const {
    const bool spelt_out = use_.caller.direct && index < evidence_.subscript.size();
    return spelt_out ? Short(evidence_.subscript[index]) : "";
  }

  std::string OfArgument(int index, const std::string& keyword) const {
    const auto& call = evidence_.call;
    // torch's losses and embeddings pass their arguments on as they are. Other code may not.
    const bool is_passed_on =
        !use_.caller.through_library && absl::c_linear_search(kPassedOn, use_.demand.call->kind);
    if (!call || !(use_.caller.direct || is_passed_on)) return "";
    if (use_.caller.direct && use_.is_method) {
      // `tensor.gather(...)`, and not an alias or `Tensor.gather(tensor, ...)`.
      if (!call->receiver || absl::EndsWith(call->excerpt.Text(*call->receiver), "Tensor"))
        return "";
      if (index-- == 0) return Short(*call->receiver);
    }
    for (int i = 0; i < std::ssize(call->arguments); ++i) {
      if (absl::StartsWith(call->excerpt.Text(call->arguments[i]), "*")) break;
      if (call->keywords[i].empty() ? i == index : call->keywords[i] == keyword)
        return Short(call->arguments[i]);
    }
    return "";
  }

  std::string Short(const Piece& piece) const {
    const std::string text = evidence_.statement->Receiver(piece);
    return text.size() > kMaxLength || absl::StrContains(text, '\n') ? "" : text;
  }

  static constexpr size_t kMaxLength = 60;
  static constexpr Kind kPassedOn[] = {Kind::kEmbedding, Kind::kClassLoss, Kind::kBinaryLoss};

  const CheckedUse& use_;
  const AssertEvidence& evidence_;
};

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

void Rewrite(const SourceCall& call, const Piece& piece, const std::string& text,
             Explanation& explanation) {
  explanation.hint = call.excerpt.With(piece, text);
  explanation.edit = call.excerpt.Replace();
}

std::string CureForLabel(const CheckedUse& use, double value, const AssertEvidence& evidence,
                         Explanation& explanation) {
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
  const auto& call = evidence.call;
  if (call && !use.caller.through_library &&
      (call->function == "cross_entropy" || call->function == "nll_loss") &&
      absl::c_count(call->keywords, "") <= 3 && !absl::c_linear_search(call->keywords, "**"))
    Rewrite(*call, call->whole, call->Spell("ignore_index", absl::StrCat(label)), explanation);
  return absl::StrCat(skip, "give the loss ignore_index=", label, ".");
}

std::string CureForEmbedding(double value, absl::string_view callee, bool through_library) {
  if (value < 0)
    return "An id cannot be negative. A label such as -100 may have got into the input.";
  if (MentionsAny(callee, {"wpe", "position", "pos_emb"}) || absl::EndsWith(callee, "pos"))
    return "These are positions, so the sequence is longer than the model allows. Truncate the "
           "input, or generate fewer tokens.";
  if (MentionsAny(callee, {"token_type"}))
    return "These are segment ids, and type_vocab_size sets how many the model has. Leave out "
           "token_type_ids for a model with one.";
  if (MentionsAny(callee,
                  {"wte", "embed_tokens", "word_embeddings", "embed_in", "get_input_embeddings"}))
    return "If the tokenizer has gained tokens, call resize_token_embeddings(len(tokenizer)) on "
           "the model.";
  return through_library ? "" : "num_embeddings has to be one more than the largest id.";
}

std::string CureForProbability(const CheckedUse& use, double value, const AssertEvidence& evidence,
                               Explanation& explanation) {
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
  if (const auto& call = evidence.call; call && call->function == "binary_cross_entropy" &&
                                        call->receiver && !use.caller.through_library)
    Rewrite(*call, call->callee, call->excerpt.Text(call->callee) + "_with_logits", explanation);
  return "If these are raw scores, use a loss with logits, such as BCEWithLogitsLoss.";
}

std::string CureFor(const CheckedUse& use, double value, const AssertEvidence& evidence,
                    Explanation& explanation) {
  switch (use.demand.call->kind) {
    case Kind::kEmbedding:
    case Kind::kEmbeddingBag:
      if (!evidence.input.empty()) return "";  // It may be a label, which a library has shifted.
      return CureForEmbedding(value,
                              evidence.library_line.empty() && evidence.call
                                  ? evidence.call->function
                                  : evidence.library_line,
                              use.caller.through_library);
    case Kind::kClassLoss:
    case Kind::kOneHot:
      return CureForLabel(use, value, evidence, explanation);
    case Kind::kBinaryLoss:
    case Kind::kProbability:
    case Kind::kWeights:
      return CureForProbability(use, value, evidence, explanation);
    default:
      return "";
  }
}

}  // namespace

Explanation ExplainBadValue(const CheckedUse& use, const Sighting& sighting, const SiteTable& sites,
                            const AssertEvidence& evidence) {
  Explanation explanation;
  explanation.source = evidence.statement.value_or(Excerpt{}).text;
  const OperandNames names(use, evidence);
  const std::string name = names.Values();
  const std::string position = SpellPosition(use, sighting.first);
  const std::string value = SpellValue(use, sighting);
  std::string& message = explanation.message;
  message = !name.empty()
                ? absl::StrCat(name, position, " is ", value)
                : absl::StrCat("The ", RoleOf(use.demand), " (", Describe(use.tensor), ") hold ",
                               value, position.empty() ? "" : " at ", position);
  absl::StrAppend(&message, ", but ", DescribeLimit(use.demand, names.Indexed()), ".");
  if (!evidence.keyword.empty() && evidence.keyword != name)
    absl::StrAppend(&message, " It was passed as ", evidence.keyword, "=.");
  if (!evidence.input.empty()) {
    absl::StrAppend(&message, " Of this call's arguments, ", evidence.input, " holds that value.");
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
  if (const std::string cure = CureFor(use, sighting.value, evidence, explanation); !cure.empty())
    absl::StrAppend(&message, "\n", cure);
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
