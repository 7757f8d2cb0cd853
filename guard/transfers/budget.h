// Limits on the transfers of one thread or task.
#ifndef DEVGUARD_GUARD_TRANSFERS_BUDGET_H_
#define DEVGUARD_GUARD_TRANSFERS_BUDGET_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "guard/policy/findings.h"
#include "guard/transfers/costs.h"

namespace devguard {

// Copies and bytes are those between devices or to and from the host.
struct Limits {
  std::optional<int64_t> syncs;
  std::optional<int64_t> copies;
  std::optional<int64_t> bytes;
};

// Names the lines, with the advice that there is for them. Empty if the limits were kept.
std::string DescribeExcess(const Limits& limits, const std::vector<Transfer>& spent,
                           const std::vector<Finding>& advice);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_BUDGET_H_
