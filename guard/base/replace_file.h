// Gives a file new content, and leaves it the same file to its users: it keeps its owner, its
// permissions and its links.
#ifndef DEVGUARD_GUARD_BASE_REPLACE_FILE_H_
#define DEVGUARD_GUARD_BASE_REPLACE_FILE_H_

#include <string>

#include "absl/strings/string_view.h"

namespace devguard {

// Whether the path is a pipe, a device, or a name for an open descriptor, such as /dev/stdout.
bool IsStreamPath(const std::string& path);

// Both return errno, or 0.

// Whether ReplaceFile would be allowed. Changes nothing.
int TestReplacing(const std::string& path);

// Takes one step where it can, so that a reader never sees half of the text. A stream is added to.
// A new file gets the permissions of `model`, if that exists.
int ReplaceFile(const std::string& path, absl::string_view text, const std::string& model = "");

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_REPLACE_FILE_H_
