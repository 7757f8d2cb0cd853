#include "bindings/guard/observers.h"
#include "bindings/module/parts.h"

namespace devguard {

// Each is defined in bindings/rules, bindings/repair or bindings/guard.
#define DEVGUARD_OBSERVERS(ROW) \
  ROW(kAdvice)                  \
  ROW(kAsyncRace)               \
  ROW(kTies)                    \
  ROW(kGuardedWrites)           \
  ROW(kStandIns)                \
  ROW(kCpuArgument)             \
  ROW(kDeviceAssert)            \
  ROW(kMemoryGrowth)            \
  ROW(kOutOfMemory)             \
  ROW(kGraphCapture)            \
  ROW(kStaleGraph)              \
  ROW(kGraphResults)            \
  ROW(kHostPointers)            \
  ROW(kHostRead)                \
  ROW(kHostSnapshots)           \
  ROW(kLedgerSource)            \
  ROW(kMissingDevice)           \
  ROW(kNoGpu)                   \
  ROW(kMovedLeaf)               \
  ROW(kSharedGpu)               \
  ROW(kStrayGradients)          \
  ROW(kStrayOptimizerState)     \
  ROW(kStreamWatch)             \
  ROW(kTorchScript)             \
  ROW(kUncaughtErrors)          \
  ROW(kValueLog)

#define DEVGUARD_DECLARATION(name) extern const Observer name;
DEVGUARD_OBSERVERS(DEVGUARD_DECLARATION)
#undef DEVGUARD_DECLARATION

absl::Span<const Observer* const> ObserverTable() {
#define DEVGUARD_ADDRESS(name) &name,
  static constexpr const Observer* kObservers[] = {DEVGUARD_OBSERVERS(DEVGUARD_ADDRESS)};
#undef DEVGUARD_ADDRESS
  static_assert(std::size(kObservers) <= kMaxObservers);
  return kObservers;
}

}  // namespace devguard
