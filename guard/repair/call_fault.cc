#include "guard/repair/call_fault.h"

#include "guard/base/format.h"

namespace devguard {

const char* CallFault::earlier_function() const {
  switch (kind) {
    case kGenerator:
      return "Generator";
    case kPinning:
      return "DataLoader";
    case kCheckpoint:
      return "load";
    case kMetaWeights:
      return "load_state_dict";
    default:
      return "";
  }
}

std::string CallFault::literal() const { return kind == kOrdinal ? DeviceName(found) : ""; }

}  // namespace devguard
