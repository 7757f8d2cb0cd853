// Keeps the control characters of source lines and names away from terminals, which would obey
// them. Those that reverse the direction of text count too. Line breaks and tabs stay.
#ifndef DEVGUARD_GUARD_BASE_PRINTABLE_H_
#define DEVGUARD_GUARD_BASE_PRINTABLE_H_

#include <string>

#include "absl/strings/string_view.h"

namespace devguard {

// Each of them becomes U+FFFD.
std::string Printable(absl::string_view text);

// Each of them becomes an escape, so the JSON keeps its value.
std::string PrintableJson(absl::string_view json);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_PRINTABLE_H_
