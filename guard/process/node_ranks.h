// The ranks of one launcher on one node. They meet in a folder, and never wait for each other.
#ifndef DEVGUARD_GUARD_PROCESS_NODE_RANKS_H_
#define DEVGUARD_GUARD_PROCESS_NODE_RANKS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "guard/report/report.h"

namespace devguard {

// Tells a rank's own children, such as DataLoader workers, where the folder is.
inline constexpr char kJobVariable[] = "_DEVGUARD_JOB";

// The variable's value. Empty unless this process is one of several local ranks, or its child.
std::string FindJob();

// Whether no other process on the node has announced this yet. True outside a job.
bool FirstOnNode(absl::string_view announcement);

// Posts this rank's `text` under `topic`. The rank that completes the set gets all of the texts.
std::vector<std::string> PostToJob(absl::string_view topic, absl::string_view text);

// Returns what to summarize at exit: `report` outside a job, the node's merged report for its last
// rank, and nothing for the others.
std::optional<Report> LeaveJob(const Report& report);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_NODE_RANKS_H_
