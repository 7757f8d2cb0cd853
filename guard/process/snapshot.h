// Puts a report together from the running state.
#ifndef DEVGUARD_GUARD_PROCESS_SNAPSHOT_H_
#define DEVGUARD_GUARD_PROCESS_SNAPSHOT_H_

#include <cstdint>
#include <vector>

#include "guard/advice/ranking.h"
#include "guard/report/report.h"
#include "guard/transfers/ledger.h"

namespace devguard {

// The state at one moment, for a report on what has happened since.
struct Bookmark {
  static Bookmark Now();

  int64_t time_ns = 0;
  std::vector<Finding> findings;
  Ledger::Mark costs;
  uint32_t steps = 0;
  int64_t worker_messages = 0;  // A position in the workers' channel.
};

// Reads the source behind advice. It needs the GIL, so then the functions below do too.
using CureSource = std::optional<Cure> (*)(const Habit& habit);
void SetCureSource(CureSource source);

// Takes one more sample, for a report on the whole run. It needs the GIL too.
using MemorySource = std::optional<MemorySummary> (*)();
void SetMemorySource(MemorySource source);

Report Snapshot(const Bookmark* since = nullptr);

// This process's report with that one finding, and nothing else.
Report ReportOn(Finding finding);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_SNAPSHOT_H_
