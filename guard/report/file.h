// Which file a process's report goes to, and adding to it.
#ifndef DEVGUARD_GUARD_REPORT_FILE_H_
#define DEVGUARD_GUARD_REPORT_FILE_H_

#include <string>

#include "absl/strings/string_view.h"

namespace devguard {

struct ProcessIdentity {
  int pid = 0;
  std::string rank;   // Empty outside a distributed job.
  std::string claim;  // What ClaimReport returned in this process or in an ancestor.
};

// The claim that this process passes on to its children: its own, unless an ancestor already
// writes to the same file.
std::string ClaimReport(absl::string_view pattern, const ProcessIdentity& process);

// Whether the file name belongs to an ancestor, so that this process has to add its pid.
bool ClaimedByAncestor(absl::string_view pattern, const ProcessIdentity& process);

std::string ReportPath(absl::string_view pattern, const ProcessIdentity& process);

// Adds to the findings of a saved report, with one write that leaves the JSON complete. Returns
// false if the file has to be written anew.
bool AppendFinding(const std::string& path, absl::string_view finding);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPORT_FILE_H_
