// The one place that writes to standard error.
#ifndef DEVGUARD_GUARD_BASE_CONSOLE_H_
#define DEVGUARD_GUARD_BASE_CONSOLE_H_

#include "absl/strings/string_view.h"

namespace devguard {

// Prints the pieces as one line. Prints nothing if the program has closed standard error, since
// one of its own files may have that descriptor by now.
void PrintLine(absl::string_view text, absl::string_view more = "") noexcept;

// For a process that started without one.
void NoteClosedStderr();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_CONSOLE_H_
