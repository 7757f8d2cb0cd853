// Matches a word that a user has typed against the valid ones.
#ifndef DEVGUARD_GUARD_BASE_SUGGESTIONS_H_
#define DEVGUARD_GUARD_BASE_SUGGESTIONS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace devguard {

// Lower case, without surrounding spaces.
std::string Normalize(absl::string_view text);

// The error for a `word` that is not among `valid`, with the nearest one as a suggestion.
absl::Status UnknownWord(absl::string_view what, absl::string_view word,
                         const std::vector<std::string>& valid);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_SUGGESTIONS_H_
