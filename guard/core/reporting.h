// Hands the report over: to its file, to standard error and to the exit status.
#ifndef DEVGUARD_GUARD_CORE_REPORTING_H_
#define DEVGUARD_GUARD_CORE_REPORTING_H_

#include <string>

#include "absl/status/status.h"
#include "guard/core/options.h"

namespace devguard {

// Holds the claim on the report's file name, so that child processes see it.
inline constexpr char kClaimVariable[] = "_DEVGUARD_REPORT_OWNER";

// Anchors a relative pattern in the present working directory.
std::string AbsolutePattern(const std::string& pattern);

std::string ReportClaim(const std::string& pattern);
absl::Status CheckReportPath(const std::string& pattern);

void SaveReport();

// Saves the report and prints the summary.
void Finish();

// Lets strict findings turn an exit status of 0 into 1.
void FailExitIfStrict();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_REPORTING_H_
