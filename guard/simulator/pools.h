// Hands out addresses as torch's caching allocator does: each stream has its own free blocks, and
// takes the smallest that fits. No data lives there. They only show which tensor reuses which.
#ifndef DEVGUARD_GUARD_SIMULATOR_POOLS_H_
#define DEVGUARD_GUARD_SIMULATOR_POOLS_H_

#include <c10/core/Stream.h>

#include <vector>

#include "guard/abi/events.h"

namespace devguard::simulator {

struct Pool;

// A block from the pool of the current stream, which gets it back at the end. Thread-safe.
class Lease {
 public:
  Lease(c10::Device device, size_t bytes);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  uintptr_t address() const { return address_; }  // 0 if it is empty.
  void Record(const c10::Stream& stream);         // As record_stream().

 private:
  Pool* pool_ = nullptr;
  uintptr_t address_ = 0;
  size_t bytes_;
  std::vector<Fence> recorded_;
};

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_POOLS_H_
