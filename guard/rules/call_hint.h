// Builds the hint for a CallFault, by rewriting the call that the user has written.
#ifndef DEVGUARD_GUARD_RULES_CALL_HINT_H_
#define DEVGUARD_GUARD_RULES_CALL_HINT_H_

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "guard/abi/tensor_facts.h"
#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"

namespace devguard {

inline std::string Quoted(Device device) { return device.is_cpu() ? "\"cpu\"" : "\"cuda\""; }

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

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_CALL_HINT_H_
