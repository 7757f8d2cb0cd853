// A worker, such as a DataLoader's, prints no summary. Its parent's summary covers it.
#ifndef DEVGUARD_GUARD_PROCESS_WORKER_REPORTS_H_
#define DEVGUARD_GUARD_PROCESS_WORKER_REPORTS_H_

#include <cstdint>
#include <vector>

#include "guard/report/report.h"

namespace devguard {

// Call it after each occurrence of a fault. Pools and persistent loaders kill their workers, so a
// worker sends each new finding at once, and its counts whenever their sum has doubled.
void KeepParentInformed();

// Before a worker hands out a result, after which it may be killed: its transfers and counts so
// far.
void HandOverNews();

// Sends the rest of a worker's last report. False if no parent will show it.
bool HandOverToParent(Report report);

// What the workers have sent after that position in their channel. One worker may send several.
std::vector<Report> WorkerReports(int64_t since = 0);

Report MergeWithWorkers(Report own, std::vector<Report> workers);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_WORKER_REPORTS_H_
