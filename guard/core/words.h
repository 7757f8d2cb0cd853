// Small pieces of wording that messages share.
#ifndef DEVGUARD_GUARD_CORE_WORDS_H_
#define DEVGUARD_GUARD_CORE_WORDS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "guard/core/tensor_facts.h"

namespace devguard {

std::string DeviceName(Device device);            // "cuda:0"
std::string Describe(const TensorFacts& tensor);  // "float32[2, 4]"
std::string FormatBytes(int64_t bytes);           // "1.5 MB"
std::string FormatSeconds(double seconds);        // "12.0 ms"

std::string Plural(int64_t count, absl::string_view noun);

// Relative to the working directory, if the file is below it.
std::string ShortPath(absl::string_view file);
std::string FileAndLine(absl::string_view file, int line);

// May start with "../". A name that is no absolute path stays as it is.
std::string RelativePath(const std::string& file, const std::string& root);

// Without comments, white space and the choice of quotes, which formatters change.
std::string BareCode(absl::string_view source);

// Gives a temporary file the name that people know it by, such as "Cell In[3]".
void NameFile(const std::string& file, const std::string& name);
std::string KnownName(absl::string_view file);

// Empty if it is not set.
std::string Variable(const char* name);

// Lower case, without surrounding spaces.
std::string Normalize(absl::string_view text);

// The error for a `word` that is not among `valid`, with the nearest one as a suggestion.
absl::Status UnknownWord(absl::string_view what, absl::string_view word,
                         const std::vector<std::string>& valid);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_WORDS_H_
