// Hands the report over: to its file, to standard error and to the exit status.
#ifndef DEVGUARD_GUARD_CORE_REPORTING_H_
#define DEVGUARD_GUARD_CORE_REPORTING_H_

#include <map>
#include <string>

#include "absl/status/status.h"
#include "guard/core/options.h"
#include "guard/core/report.h"

namespace devguard {

// A file that an option names.
struct Output {
  const char* option;
  std::string Options::*pattern;
  // Holds the claim on the file's name, so that child processes see it.
  const char* claim_variable;
};

inline constexpr Output kReportOutput{"report", &Options::report, "_DEVGUARD_REPORT_OWNER"};
inline constexpr Output kTimelineOutput{"timeline", &Options::timeline, "_DEVGUARD_TIMELINE_OWNER"};

// Anchors relative patterns in the present working directory.
void AnchorOutputs(Options& options);
absl::Status CheckOutputs(const Options& options);
// The environment variables to set.
std::map<std::string, std::string> OutputClaims(const Options& options);
std::string OutputPath(const Output& output, const std::string& pattern);

Process DescribeThisProcess();

// Gets a new finding into the report file, since the process may be killed before it can write
// anything at exit. The whole report is only written again when the findings have doubled.
void SaveFinding(const Finding& finding);

// Closes the timeline, saves the report and prints the summary. Does not throw.
void Finish();

// Lets strict findings turn an exit status of 0 into 1.
void FailExitIfStrict();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_REPORTING_H_
