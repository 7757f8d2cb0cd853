// Applies exact edits to a file's text.
#ifndef DEVGUARD_GUARD_FIX_TEXT_EDITS_H_
#define DEVGUARD_GUARD_FIX_TEXT_EDITS_H_

#include <string>

#include "absl/status/statusor.h"
#include "guard/policy/findings.h"

namespace devguard {

// `text` is UTF-8, and keeps its line ends. Fails if edits overlap, or were made for another text.
absl::StatusOr<std::string> ApplyEdits(absl::string_view text, Patch edits);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_FIX_TEXT_EDITS_H_
