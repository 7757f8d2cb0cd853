// The files that this process writes, and how it names itself in them.
#ifndef DEVGUARD_GUARD_PROCESS_OUTPUTS_H_
#define DEVGUARD_GUARD_PROCESS_OUTPUTS_H_

#include <map>
#include <string>

#include "absl/status/status.h"
#include "guard/base/options.h"
#include "guard/report/output_kind.h"
#include "guard/report/report.h"

namespace devguard {

// A file that an option names.
struct Output {
  OutputKind kind;
  std::string Options::*pattern;
  // Holds the claim on the file's name, so that child processes see it.
  const char* claim_variable;
};

inline constexpr Output kReportOutput{OutputKind::kReport, &Options::report,
                                      "_DEVGUARD_REPORT_OWNER"};
inline constexpr Output kTimelineOutput{OutputKind::kTimeline, &Options::timeline,
                                        "_DEVGUARD_TIMELINE_OWNER"};

// Where this process began. Until it is set, the working directory stands in for it.
void SetStartFolder(const std::string& folder);
// Resolves the relative paths among the options against the folder where the run began. That is an
// ancestor's folder if it had the same setting, so that all processes of a run mean the same file.
void AnchorOutputs(Options& options);
absl::Status CheckOutputs(const Options& options);
// The environment variables to set.
std::map<std::string, std::string> OutputClaims(const Options& options);
std::string OutputPath(const Output& output, const std::string& pattern);
// A child's own file is as private as the one under the plain name.
absl::Status WriteOutput(const Output& output, const std::string& pattern, absl::string_view text);

// Whether an ancestor of this process writes the file under its plain name.
bool BelongsToAncestor(const Output& output);

// The `timeline` option, or nothing outside of `timeline_steps`.
const std::string& DueTimeline();
// Starts that timeline, or lets it go on after a pause.
void OpenTimeline();
// Call it before the options change, since the last window does not tell what was recorded earlier.
void NoteNewTimelineWindow(const Options& next);

Process DescribeThisProcess();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_OUTPUTS_H_
