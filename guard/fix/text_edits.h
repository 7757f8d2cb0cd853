// Turns hints into exact edits, and applies those to a file's text.
#ifndef DEVGUARD_GUARD_FIX_TEXT_EDITS_H_
#define DEVGUARD_GUARD_FIX_TEXT_EDITS_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "guard/policy/findings.h"

namespace devguard {

// Gives the lines that an edit covers, without their ends. None if the file may not be edited.
using LineReader = absl::FunctionRef<std::vector<std::string>(const Edit& edit)>;

// Fills in the cause, the edits and the alternatives. Drops a fix that lies in a file which may not
// be edited.
void DeriveEdits(Rule rule, const Site& site, LineReader read, Explanation& explanation);

// `text` is UTF-8, and keeps its line ends. Fails if edits overlap, or were made for another text.
absl::StatusOr<std::string> ApplyEdits(absl::string_view text, Patch edits);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_FIX_TEXT_EDITS_H_
