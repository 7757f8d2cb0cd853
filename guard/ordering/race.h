// Two accesses to the same memory that nothing orders, of which at least one writes.
#ifndef DEVGUARD_GUARD_ORDERING_RACE_H_
#define DEVGUARD_GUARD_ORDERING_RACE_H_

#include <optional>

#include "guard/base/rule_table.h"
#include "guard/ordering/stream_order.h"

namespace devguard {

struct Race {
  enum Outcome : uint8_t { kLeftAlone, kWaited, kGaveUp, kCapturing };

  Rule rule() const {
    return earlier.use.work.kind == Work::kAsyncCopy && !earlier.use.freed ? Rule::kAsyncRace
                                                                           : Rule::kStreamRace;
  }
  // The line of the copy for async-race, and of the later access for stream-race.
  ExpressionId site() const {
    return (rule() == Rule::kAsyncRace ? earlier.use : later).work.caller.expression;
  }
  ExpressionId other_site() const {
    return (rule() == Rule::kAsyncRace ? later : earlier.use).work.caller.expression;
  }

  Conflict earlier;
  Use later;
  std::optional<Fence> stream;  // Of the later access. Absent if the host makes it.
  AddressRange storage;         // Empty for host memory.
  // The later access is a kernel's that was not launched on torch's current stream.
  bool ignores_current_stream = false;
  Outcome outcome = kLeftAlone;
  ExpressionId variant = kNowhere;  // Of the later access, with the library's line beneath it.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_RACE_H_
