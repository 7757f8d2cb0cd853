// A report's contents as people read them: findings by their cause, and transfers by their line.
#ifndef DEVGUARD_GUARD_REPORT_GROUPING_H_
#define DEVGUARD_GUARD_REPORT_GROUPING_H_

#include <optional>
#include <string>
#include <vector>

#include "guard/report/report.h"

namespace devguard {

// The findings that one patch cures.
struct Cause {
  // "It also fails at ...", or empty.
  std::string DescribeOtherSites() const;

  Finding lead;                 // The first. For advice, with the counts and times of all.
  std::vector<size_t> members;  // Positions in the report's findings.
  std::vector<Site> other_sites;
  // Worth telling unasked: any fault, and advice that would save a noticeable part of the run.
  bool notable = true;
};

// Faults in their order, then advice by the time that it would save.
std::vector<Cause> GroupByCause(const Report& report);

// All transfers of one line. A blocking copy and the sync that ends it share a row.
struct LineCost {
  Site site;
  std::string copies;  // "3 h2d, 1 d2h"
  int64_t copy_count = 0;
  int64_t syncs = 0;
  int64_t bytes = 0;
  std::optional<double> blocked_seconds;
  std::optional<double> lost_seconds;
  std::optional<double> kernel_wait_seconds;
  std::optional<double> gpu_seconds;
  std::optional<double> idle_seconds;
  std::optional<bool> in_loop;
  std::optional<bool> in_training;
  std::vector<LineCost> inside;  // The same transfers, by the library's lines that made them.
};

// The costliest first: by the time lost if that is known, and otherwise by the time blocked.
std::vector<LineCost> CostsByLine(const std::vector<Transfer>& transfers);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPORT_GROUPING_H_
