// Limits on the transfers of one thread or task.
#ifndef DEVGUARD_GUARD_CORE_BUDGET_H_
#define DEVGUARD_GUARD_CORE_BUDGET_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "guard/core/costs.h"
#include "guard/core/findings.h"

namespace devguard {

// Identifies a Python context. Tasks that it starts have the same variables.
struct Task {
  const void* context = nullptr;
  const void* variables = nullptr;
};

// Copies and bytes are those between devices or to and from the host.
struct Limits {
  std::optional<int64_t> syncs;
  std::optional<int64_t> copies;
  std::optional<int64_t> bytes;
};

// "1.5 MB", "64KiB" or "100".
absl::StatusOr<int64_t> ParseBytes(absl::string_view text);

// Names the lines, with the advice that there is for them. Empty if the limits were kept.
std::string DescribeExcess(const Limits& limits, const std::vector<Transfer>& spent,
                           const std::vector<Finding>& advice);

// What the scopes of each task ask of its transfers, in a form that needs no GIL. Thread-safe.
class Accounts {
 public:
  struct Account {
    Task task;
    RuleSet allowed;
    CostTable spent;
    std::string blind;  // Why transfers may have been missed.
  };

  std::shared_ptr<Account> Open(Task task, RuleSet allowed);
  void Close(const std::shared_ptr<Account>& account);
  bool any() const { return any_.load(std::memory_order_relaxed); }
  // Returns the rules that the task allows.
  RuleSet Charge(Task task, SpotId spot, const TransferEvent& event);
  // An empty reason means that counting has resumed.
  void SetBlind(absl::string_view reason);

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Account>> open_;
  std::string blind_;
  std::atomic<bool> any_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_BUDGET_H_
