// What to do about a fault. Pure functions.
#ifndef DEVGUARD_GUARD_POLICY_POLICY_H_
#define DEVGUARD_GUARD_POLICY_POLICY_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "guard/abi/tensor_facts.h"
#include "guard/base/options.h"

namespace devguard {

enum class Action : uint8_t { kMigrated, kRaised, kObserved };

const char* ActionName(Action action);

// Why no faithful repair exists.
enum class Obstacle : uint8_t {
  kNone,
  kCutsGradient,
  kNoHostType,
  kLeftOutOfOptimizer,
  kHoldsNoData,
  kCapturing,
  kOpaque,
  kSharesMemory,
  kUnrepeatable,
  kSeveralRanks,
  kForked,
  kWrittenCopy,
  kRetryFailed,
  kNoLeaf,
  kDistributed,
  kNoRepair,
  kWatched,
  kRandomDrawn,
  kStaleValue,
  kUnknownOwner,
  kUnseenWrites,
  kSharedHostCopy,
  kSharedState,
  kNamedView,
  kDrawnOnHost,
  kTracedWrite,
  kWiderResult,
  kOtherResultType,
  kRetryFailedAfterMove,
};

struct Situation {
  Mode mode = Mode::kMigrate;
  bool handled = false;     // The program catches the error between the call and its own line.
  bool suppressed = false;  // By the option or by an allow() scope.
  Obstacle obstacle = Obstacle::kNone;
  bool handled_further_out = false;  // A caller of that line can carry on after the error.
  bool expected = false;             // That caller is a test which asks for the error.
};

struct Decision {
  bool repair = false;
  bool annotate = false;         // Add the hint to the framework's error.
  std::optional<Action> record;  // Store a finding.
};

Decision Decide(const Situation& situation);

// A sentence for the finding.
const char* Reason(Obstacle obstacle);

// "Not migrated: ...", or empty if the mode would not have migrated anyway.
std::string WhyNotMigrated(const Situation& situation);

// Whether the Python module is known only to read the arrays that it is given.
bool OnlyReads(absl::string_view module);

bool NumpyLacks(absl::string_view dtype_name);

Obstacle HostReadObstacle(const TensorFacts& tensor, bool caller_only_reads);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_POLICY_POLICY_H_
