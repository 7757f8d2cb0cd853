// Whether one expression uploads the same bytes time after time.
#ifndef DEVGUARD_GUARD_CORE_SAMENESS_H_
#define DEVGUARD_GUARD_CORE_SAMENESS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace devguard {

// Thread-safe without blocking: a thread that finds another one hashing gets false.
class Sameness {
 public:
  // Returns whether `data` is what came last. Large blocks are sampled, and read whole only at
  // their 2nd, 4th, 8th... match. Data that keeps changing is soon not read at all, and
  // neither is memory that turns out not to be the host's.
  bool Repeats(absl::string_view data);

 private:
  bool Compare(absl::string_view data);

  std::atomic<bool> busy_ = false;
  const void* readable_ = nullptr;
  size_t sample_ = 0;
  size_t whole_ = 0;
  int64_t matches_ = 0;
  int64_t misses_ = 0;
  bool varies_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_SAMENESS_H_
