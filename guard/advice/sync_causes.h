// The places in torch and in common libraries that make the host wait, each with its cure.
#ifndef DEVGUARD_GUARD_ADVICE_SYNC_CAUSES_H_
#define DEVGUARD_GUARD_ADVICE_SYNC_CAUSES_H_

#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "guard/advice/advice_rule.h"

namespace devguard {

struct SyncCause {
  Remedy Explain(const AdviceEvidence& evidence) const {
    return {message, cure != nullptr ? cure(evidence) : std::vector<Fix>{}};
  }

  // Part of the path of a frame beneath the user's line. Empty for an operator that has no frame.
  const char* file = "";
  // The frame's function, or the operator. Any of these names, or any function if there are none.
  const char* functions = "";
  const char* text = "";  // Part of the frame's line, where one function syncs for several reasons.
  const char* message = "";
  // No fixes if the source gives the cure no place.
  std::vector<Fix> (*cure)(const AdviceEvidence& evidence) = nullptr;
  const char* named_calls = "";  // What the cure wants as LibraryEvidence::named_call.
};

// By the frames beneath the expression. Null if none of them is known.
const SyncCause* FindSyncCause(const SiteTable& sites, ExpressionId expression);
// By the name of an operator that the user calls.
const SyncCause* FindSyncCause(absl::string_view function);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ADVICE_SYNC_CAUSES_H_
