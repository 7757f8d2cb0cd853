// What a run found and cost, as JSON and as text.
#ifndef DEVGUARD_GUARD_CORE_REPORT_H_
#define DEVGUARD_GUARD_CORE_REPORT_H_

#include <string>
#include <vector>

#include "guard/core/findings.h"
#include "guard/core/ledger.h"
#include "guard/core/options.h"

namespace devguard {

// Something that was lost or could not be measured.
struct Gap {
  std::string part;
  std::string reason;

  friend bool operator==(const Gap&, const Gap&) = default;
};

struct Report {
  static constexpr int kSchema = 1;

  Mode mode{};
  int pid = 0;
  bool simulated = false;
  double run_seconds = 0;
  std::vector<Finding> findings;
  std::vector<Transfer> transfers;
  std::vector<Gap> unavailable;
};

std::string ToJson(const Report& report);

// Tables of at most `max_rows` findings and as many lines with transfers, the costliest first.
std::string ToText(const Report& report, size_t max_rows);

// Whether the summary is due at exit.
bool WorthPrinting(const Report& report, Summary summary);

const char* ActionName(Action action);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_REPORT_H_
