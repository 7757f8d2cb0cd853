// Hands the report over: to its file and to standard error.
#ifndef DEVGUARD_GUARD_PROCESS_FINISH_H_
#define DEVGUARD_GUARD_PROCESS_FINISH_H_

#include "guard/report/report.h"

namespace devguard {

// Gets a new finding into the report file, since the process may be killed before it can write
// anything at exit. The whole report is only written again when the findings have doubled.
void SaveFinding(const Finding& finding);

// Closes the timeline, saves the report, and prints the summary or leaves it to a worker's parent.
// Does not throw.
void Finish();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_FINISH_H_
