// Hands out addresses as torch's caching allocator does: each stream has its own free blocks, and
// takes the smallest that fits. A capture has a pool of its own. No data lives there. They only
// show which tensor reuses which.
#ifndef DEVGUARD_GUARD_SIMULATOR_POOLS_H_
#define DEVGUARD_GUARD_SIMULATOR_POOLS_H_

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <vector>

#include "guard/abi/events.h"

namespace devguard::simulator {

class Pool;

// A block from the pool of the current stream, which gets it back at the end. Thread-safe.
class Lease {
 public:
  Lease(c10::Device device, c10::Storage twin);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  uintptr_t address() const { return address_; }  // 0 if it is empty.
  void Record(const c10::Stream& stream);         // As record_stream().
  const c10::Storage& twin() const { return twin_; }
  uint64_t serial() const { return serial_; }  // It grows with each lease.

  // A replay has to find the data at an address. Only listed leases are found, so that a program
  // without graphs does not pay for that. ListFromNowOn() returns the next serial.
  void List();
  static uint64_t ListFromNowOn();
  static std::vector<std::pair<uintptr_t, c10::Storage>> Overlapping(uintptr_t address,
                                                                     size_t bytes);

 private:
  c10::Storage twin_;
  size_t data_bytes_;  // Of the twin, until a kernel resizes that.
  uint64_t serial_ = 0;
  Pool* pool_ = nullptr;
  uintptr_t address_ = 0;
  size_t bytes_;
  std::vector<Fence> recorded_;
};

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_POOLS_H_
