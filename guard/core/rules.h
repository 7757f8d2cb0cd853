// The table of rules.
#ifndef DEVGUARD_GUARD_CORE_RULES_H_
#define DEVGUARD_GUARD_CORE_RULES_H_

#include <bitset>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace devguard {

// One row for each rule: enumerator, public name, severity.
#define DEVGUARD_RULES(ROW)                          \
  ROW(kHostRead, "host-read", "error")               \
  ROW(kMixedDevices, "mixed-devices", "error")       \
  ROW(kCpuArgument, "cpu-argument", "error")         \
  ROW(kMissingDevice, "missing-device", "error")     \
  ROW(kMissingBackend, "missing-backend", "error")   \
  ROW(kMissingLibrary, "missing-library", "error")   \
  ROW(kAsyncRace, "async-race", "warning")           \
  ROW(kMovedLeaf, "moved-leaf", "warning")           \
  ROW(kCpuFallback, "cpu-fallback", "warning")       \
  ROW(kPartitionOrder, "partition-order", "warning") \
  ROW(kSharedGpu, "shared-gpu", "warning")           \
  ROW(kSyncInLoop, "sync-in-loop", "advice")         \
  ROW(kRepeatedUpload, "repeated-upload", "advice")  \
  ROW(kRoundTrip, "round-trip", "advice")            \
  ROW(kBuiltOnHost, "built-on-host", "advice")       \
  ROW(kWidenedUpload, "widened-upload", "advice")    \
  ROW(kPageableCopy, "pageable-copy", "advice")

enum class Rule : uint8_t {
#define DEVGUARD_ENUMERATOR(id, name, severity) id,
  DEVGUARD_RULES(DEVGUARD_ENUMERATOR)
#undef DEVGUARD_ENUMERATOR
};

inline constexpr int kRuleCount = static_cast<int>(Rule::kPageableCopy) + 1;

using RuleSet = std::bitset<32>;

inline bool Has(RuleSet rules, Rule rule) { return rules[static_cast<size_t>(rule)]; }
bool IsAdvice(Rule rule);

const char* RuleName(Rule rule);
const char* SeverityName(Rule rule);
absl::StatusOr<Rule> ParseRule(absl::string_view name);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_RULES_H_
