// The kinds of file that devguard writes, and which existing files each may replace.
#ifndef DEVGUARD_GUARD_REPORT_OUTPUT_KIND_H_
#define DEVGUARD_GUARD_REPORT_OUTPUT_KIND_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace devguard {

enum class OutputKind : uint8_t { kBaseline, kSarif, kTimeline, kReport, kPage };

// "baseline", "sarif", "timeline", "report" or "page".
absl::StatusOr<OutputKind> ParseOutputKind(absl::string_view name);

// An option whose file name was forgotten takes the next word, which is a program or an input. So
// an output replaces only an empty file, an earlier output of its own kind, or a file with its
// kind's extension that is neither a program nor another kind of output.
absl::Status CheckOutputFile(OutputKind kind, const std::string& path);

// See ReplaceFile. The text holds no control characters afterwards, in case it is printed.
absl::Status WriteOutputFile(OutputKind kind, const std::string& path, absl::string_view text,
                             const std::string& model = "");

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPORT_OUTPUT_KIND_H_
