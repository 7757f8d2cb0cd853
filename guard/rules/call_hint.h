// Builds the hint for a CallFault, by rewriting the call that the user has written.
#ifndef DEVGUARD_GUARD_RULES_CALL_HINT_H_
#define DEVGUARD_GUARD_RULES_CALL_HINT_H_

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "guard/abi/tensor_facts.h"
#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"

namespace devguard {

inline std::string Quoted(Device device) { return device.is_cpu() ? "\"cpu\"" : "\"cuda\""; }

// The first rewrite that applies is the hint, and the others are lesser fixes. If none does, the
// message says in words what to do.
class CallHint {
 public:
  CallHint(const CallEvidence& evidence, std::string message, std::string advice)
      : evidence_(evidence), advice_(std::move(advice)) {
    explanation_.message = std::move(message);
    if (evidence.statement) explanation_.source = evidence.statement->text;
  }

  CallHint& KeepDefaultOnCpu() {
    const auto& call = evidence_.default_device;
    if (!call || call->arguments.empty()) return *this;
    absl::StrAppend(&explanation_.message,
                    "\nThe library expects the CPU to be the default device.");
    return Rewrite(call->excerpt, call->arguments.front(), "\"cpu\"");
  }

  // f(..., device=d) becomes f(...).to(d).
  CallHint& MoveResult(bool applies, bool safe = false) {
    const auto& call = evidence_.call;
    if (!applies || !call || call->Keyword("device").empty()) return *this;
    return Rewrite(call->excerpt, call->whole,
                   absl::StrCat(call->Spell("device", ""), ".to(", call->Keyword("device"), ")"),
                   safe);
  }

  // x.method(...) becomes x, unless the call may also cast it.
  CallHint& DropMethod(const std::string& method) {
    const auto& call = evidence_.call;
    if (!call || call->function != method || !call->receiver) return *this;
    if (std::ranges::count(call->keywords, "") > 1 || !call->Keyword("dtype").empty()) return *this;
    return Rewrite(call->excerpt, call->whole, call->excerpt.Receiver(*call->receiver));
  }

  CallHint& SetEarlier(const std::string& keyword, const std::string& value, size_t position) {
    const auto& call = evidence_.earlier;
    if (!call) return *this;
    return Rewrite(call->excerpt, call->whole, call->Spell(keyword, value, position));
  }

  CallHint& ReplaceLiteral(const std::string& text) {
    return evidence_.literal ? Rewrite(*evidence_.literal, evidence_.literal_piece, text) : *this;
  }

  Explanation Done() {
    if (!explanation_.edit && !advice_.empty())
      absl::StrAppend(&explanation_.message, "\n", advice_);
    return std::move(explanation_);
  }

 private:
  CallHint& Rewrite(const Excerpt& excerpt, const Piece& piece, const std::string& text,
                    bool safe = false) {
    Fix fix{excerpt.With(piece, text), safe ? excerpt.Replace().Safe() : excerpt.Replace()};
    if (explanation_.edit) {
      explanation_.lesser_fixes.push_back(std::move(fix));
    } else {
      explanation_.hint = std::move(fix.hint);
      explanation_.edit = std::move(fix.edit);
    }
    return *this;
  }

  const CallEvidence& evidence_;
  std::string advice_;
  Explanation explanation_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_CALL_HINT_H_
