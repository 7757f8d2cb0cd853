// A fault in what a call asks for, rather than in where one of its tensors is.
#ifndef DEVGUARD_GUARD_REPAIR_CALL_FAULT_H_
#define DEVGUARD_GUARD_REPAIR_CALL_FAULT_H_

#include <cstdint>

#include "guard/abi/tensor_facts.h"
#include "guard/base/rule_table.h"

namespace devguard {

struct CallFault {
  enum Kind : uint8_t {
    // cpu-argument
    kGenerator,          // It is on `found`, and the data on `wanted`.
    kLegacyConstructor,  // It was given the device `wanted`.
    kPinning,            // The data is on `found`.
    // missing-device
    kOrdinal,     // `found` does not exist.
    kCheckpoint,  // It was saved from `found`, which does not exist.
    kMetaWeights,
    kFork,
  };

  Rule rule() const { return kind < kOrdinal ? Rule::kCpuArgument : Rule::kMissingDevice; }
  const char* name() const {
    constexpr const char* kNames[] = {"generator",  "legacy constructor", "pinning", "ordinal",
                                      "checkpoint", "meta weights",       "fork"};
    return kNames[kind];
  }

  // How source spells the device that is wanted.
  const char* literal() const { return wanted.is_cpu() ? "\"cpu\"" : "\"cuda\""; }

  Kind kind;
  Device found;
  Device wanted;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPAIR_CALL_FAULT_H_
