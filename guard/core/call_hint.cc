#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/core/hints.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

std::string Quoted(Device device) { return device.is_cpu() ? "\"cpu\"" : "\"cuda\""; }

// Starts from a pattern, which the first rewrite of the user's own code replaces.
class CallHint {
 public:
  CallHint(const CallEvidence& evidence, std::string message, std::string pattern)
      : evidence_(evidence) {
    explanation_.message = std::move(message);
    explanation_.hint = std::move(pattern);
    if (evidence.statement) explanation_.source = evidence.statement->text;
  }

  // f(..., device=d) becomes f(...).to(d).
  CallHint& MoveResult(bool applies = true) {
    const auto& call = evidence_.call;
    if (!applies || !call || call->Keyword("device").empty()) return *this;
    return Rewrite(call->excerpt, call->whole,
                   absl::StrCat(call->Spell("device", ""), ".to(", call->Keyword("device"), ")"));
  }

  // x.method(...) becomes x.
  CallHint& DropMethod(const std::string& method) {
    const auto& call = evidence_.call;
    if (!call || call->function != method || !call->receiver) return *this;
    return Rewrite(call->excerpt, call->whole, call->excerpt.Receiver(*call->receiver));
  }

  CallHint& SetEarlier(const std::string& keyword, const std::string& value,
                       size_t max_positional) {
    const auto& call = evidence_.earlier;
    if (!call) return *this;
    // The keyword replaces its positional form.
    SourceCall kept = *call;
    while (kept.keywords.size() > max_positional && kept.keywords[max_positional].empty()) {
      kept.keywords.erase(kept.keywords.begin() + static_cast<ptrdiff_t>(max_positional));
      kept.arguments.erase(kept.arguments.begin() + static_cast<ptrdiff_t>(max_positional));
    }
    return Rewrite(call->excerpt, call->whole, kept.Spell(keyword, value));
  }

  CallHint& ReplaceLiteral(const std::string& text) {
    return evidence_.literal ? Rewrite(*evidence_.literal, evidence_.literal_piece, text) : *this;
  }

  Explanation Done() { return std::move(explanation_); }

 private:
  CallHint& Rewrite(const Excerpt& excerpt, const Piece& piece, const std::string& text) {
    if (explanation_.edit) return *this;
    explanation_.hint = excerpt.With(piece, text);
    explanation_.edit = excerpt.Replace();
    return *this;
  }

  const CallEvidence& evidence_;
  Explanation explanation_;
};

}  // namespace

const char* CallFault::earlier_function() const {
  switch (kind) {
    case kGenerator:
      return "Generator";
    case kPinning:
      return "DataLoader";
    case kCheckpoint:
      return "load";
    case kMetaWeights:
      return "load_state_dict";
    default:
      return "";
  }
}

std::string CallFault::literal() const { return kind == kOrdinal ? DeviceName(found) : ""; }

Explanation ExplainCall(const CallFault& fault, const CallEvidence& evidence) {
  const std::string found = DeviceName(fault.found);
  const std::string wanted = Quoted(fault.wanted);
  const auto hint = [&](std::string message, std::string pattern) {
    return CallHint(evidence, std::move(message), std::move(pattern));
  };
  switch (fault.kind) {
    case CallFault::kGenerator:
      return hint(absl::StrFormat("The generator is on %s, but the numbers are wanted on %s.",
                                  found, DeviceName(fault.wanted)),
                  absl::StrCat("generator = torch.Generator(device=", wanted, ")"))
          .MoveResult(fault.found.is_cpu())
          .SetEarlier("device", wanted, 0)
          .Done();
    case CallFault::kLegacyConstructor:
      return hint("torch.Tensor() and its typed forms can only make CPU tensors.",
                  absl::StrCat("torch.tensor(data, device=", wanted, ")"))
          .MoveResult()
          .Done();
    case CallFault::kPinning:
      return hint(absl::StrCat("Only host memory can be pinned, and this data is already on ",
                               found, "."),
                  "DataLoader(dataset, pin_memory=False)")
          .DropMethod("pin_memory")
          .SetEarlier("pin_memory", "False", 7)
          .Done();
    case CallFault::kOrdinal:
      return hint(absl::StrCat("This process has no ", found, "."),
                  "device = torch.device(\"cuda\")")
          .ReplaceLiteral(wanted)
          .Done();
    case CallFault::kCheckpoint:
      return hint(absl::StrCat("The checkpoint asks for ", found,
                               ", which this process does not have."),
                  absl::StrCat("torch.load(file, map_location=", wanted, ")"))
          .SetEarlier("map_location", wanted, 1)
          .Done();
    case CallFault::kMetaWeights:
      return hint(
                 "The weights are still on meta. Loading copies nothing into them unless it "
                 "assigns.",
                 "model.load_state_dict(state, assign=True)")
          .SetEarlier("assign", "True", 2)
          .Done();
    case CallFault::kFork:
      break;
  }
  return hint(
             "This worker was forked after CUDA had started, so it cannot use the GPU.\n"
             "Keep the data on the CPU here and move each batch in the training loop, or spawn the "
             "workers.",
             "DataLoader(dataset, multiprocessing_context=\"spawn\")")
      .DropMethod("to")
      .DropMethod("cuda")
      .Done();
}

}  // namespace devguard
