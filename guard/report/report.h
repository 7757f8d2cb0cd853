// What a run found and cost, as JSON and as text.
#ifndef DEVGUARD_GUARD_REPORT_REPORT_H_
#define DEVGUARD_GUARD_REPORT_REPORT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "guard/base/options.h"
#include "guard/memory/history.h"
#include "guard/policy/findings.h"
#include "guard/timeline/close_up.h"
#include "guard/transfers/costs.h"

namespace devguard {

// Something that was lost or could not be measured.
struct Gap {
  std::string part;
  std::string reason;

  friend bool operator==(const Gap&, const Gap&) = default;
};

struct Process {
  // "rank 3", a worker's name, or "host:pid".
  std::string Label() const;

  std::string host;
  int pid = 0;
  std::optional<int> rank;
  std::string worker;
  std::string gpu;  // Its UUID.
  int64_t bytes = 0;
  std::optional<double> blocked_seconds;
};

struct Report {
  static constexpr int kSchema = 1;

  Mode mode{};
  bool simulated = false;
  double run_seconds = 0;
  int64_t steps = 0;  // Backward passes, summed over the processes.
  std::vector<Process> processes;
  std::vector<Finding> findings;  // Faults as they occurred, then advice by its cost.
  std::vector<Transfer> transfers;
  std::optional<TimelineSummary> timeline;
  std::optional<MemorySummary> memory;  // Of the process with the highest peak.
  std::vector<Gap> unavailable;
};

std::string ToJson(const Report& report);
std::string ToJson(const Finding& finding);

// For text that devguard has just written itself. Throws if it is damaged.
Explanation ExplanationFromJson(absl::string_view text);  // On one line.
absl::StatusOr<Report> FromJson(absl::string_view text);

// Leaves out known findings. Paths start at the repository that holds `folder`, or else at it.
std::string ToSarif(const Report& report, const std::string& folder);

// Joins findings and transfers that have the same line. Takes time in proportion to the input.
Report Merge(const std::vector<Report>& reports);

// "1 cause, 3 findings". The terminal, the page, pytest and notebooks all count with this.
std::string DescribeCounts(const Report& report);
std::string DescribeCost(const Finding& advice);
// Which ranks or workers had it. Empty for a report on one ordinary process.
std::string DescribeWitnesses(const Finding& finding, const Report& report);

enum class Detail : uint8_t {
  kSummary,  // For the end of a run: short tables, and only advice that matters.
  kFull,
};
std::string ToText(const Report& report, Detail detail);

// Whether the summary is due at exit.
bool WorthPrinting(const Report& report, Summary summary);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPORT_REPORT_H_
