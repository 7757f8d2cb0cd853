// The accesses to one piece of memory that a later one could still race with.
#ifndef DEVGUARD_GUARD_ORDERING_USES_H_
#define DEVGUARD_GUARD_ORDERING_USES_H_

#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "guard/base/sites.h"
#include "guard/ordering/clocks.h"
#include "guard/ordering/region.h"

namespace devguard {

// What makes an access.
struct Work {
  enum Kind : uint8_t { kOperator, kAsyncCopy, kCollective, kKernel };

  Caller caller;
  Kind kind = kOperator;
  bool in_backward = false;
  int8_t gpu = 0;  // Of its stream.
  int thread = 0;
  const char* name = "";  // It lasts as long as the process. Empty if unknown.
  int64_t time_ns = 0;    // Only while a timeline is recorded.
};

// How a block of GPU memory was allocated.
struct Maker {
  Caller caller;
  StreamId stream = 0;
};

struct Use {
  Region region;
  bool writes = false;
  Work work;
  Epoch epoch;
  // Set once the allocator has handed the memory out again. It is the maker of the old tensor.
  std::optional<Maker> freed;
};

// A use is dropped only if the host has waited for it, or if any race with it is also one with a
// later use. So there is no limit to their number. Not thread-safe.
class Uses {
 public:
  // One that the access has not waited for, and if possible one that is not in doubt. Without a
  // stream, the host itself makes the access.
  const Use* FindConflict(const Region& region, bool writes, std::optional<StreamId> stream,
                          const Clocks& clocks) const;
  // For the latest use, which may replace older ones.
  void Add(Use use, const Clocks& clocks);
  void Insert(Use use);
  void DropIf(absl::FunctionRef<bool(const Use&)> is_unwanted);
  void DropFinished(const Clocks& clocks);

  bool empty() const { return uses_.empty(); }
  // Their regions must stay as they are.
  absl::Span<Use> all() { return absl::MakeSpan(uses_); }

 private:
  static constexpr size_t kFewUses = 3;

  // Ordered by the magnitude of their length, and then by their first byte. Those near a region can
  // then be found by bisection, however many rows of a tensor are in use.
  absl::InlinedVector<Use, kFewUses> uses_;
  size_t sweep_at_ = kFewUses;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_USES_H_
