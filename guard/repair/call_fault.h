// A fault in what a call asks for, rather than in where one of its tensors is.
#ifndef DEVGUARD_GUARD_REPAIR_CALL_FAULT_H_
#define DEVGUARD_GUARD_REPAIR_CALL_FAULT_H_

#include <cstdint>
#include <string>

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
  // What to look for in the source, for CallEvidence's `earlier` and `literal`.
  const char* earlier_function() const;
  std::string literal() const;

  Kind kind;
  Device found;
  Device wanted;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPAIR_CALL_FAULT_H_
