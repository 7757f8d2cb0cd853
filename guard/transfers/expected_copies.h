// Copies that a library will make on a thread of its own. They are known by direction and size,
// since nothing else ties such a copy to its cause.
#ifndef DEVGUARD_GUARD_TRANSFERS_EXPECTED_COPIES_H_
#define DEVGUARD_GUARD_TRANSFERS_EXPECTED_COPIES_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "guard/abi/events.h"
#include "guard/base/sites.h"

namespace devguard {

// Thread-safe. Each entry is one word, because a fork could leave a lock taken. Only the latest
// are kept, and none of 256 GiB or more.
class ExpectedCopies {
 public:
  void Add(TransferKind kind, int64_t bytes, ExpressionId expression);
  // The expression of the latest such copy, which is then no longer expected. Nowhere if there is
  // none.
  ExpressionId Take(TransferKind kind, int64_t bytes);

 private:
  std::array<std::atomic<uint64_t>, 64> entries_{};
  std::atomic<size_t> next_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_EXPECTED_COPIES_H_
