// How messages and reports name source files.
#ifndef DEVGUARD_GUARD_BASE_PATHS_H_
#define DEVGUARD_GUARD_BASE_PATHS_H_

#include <string>

#include "absl/strings/string_view.h"

namespace devguard {

// Relative to the working directory, if the file is below it.
std::string ShortPath(absl::string_view file);
std::string FileAndLine(absl::string_view file, int line);  // "train.py:40"
// May start with "../". A name that is not an absolute path stays as it is.
std::string RelativePath(const std::string& file, const std::string& root);

// Gives a temporary file the name that people know it by, such as "Cell In[3]".
void NameFile(const std::string& file, const std::string& name);
std::string KnownName(absl::string_view file);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_PATHS_H_
