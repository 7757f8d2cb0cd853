// Counts each simulated GPU's memory as torch's CUDA allocator does, but with no cache. Any thread.
#ifndef DEVGUARD_GUARD_SIMULATOR_ACCOUNTS_H_
#define DEVGUARD_GUARD_SIMULATOR_ACCOUNTS_H_

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>

namespace devguard::simulator {

// _devguard/simulator/accounts.py reads and writes these in place.
struct Statistic {
  void Add(int64_t amount);

  std::atomic<int64_t> current;
  std::atomic<int64_t> peak;
  std::atomic<int64_t> allocated;
  std::atomic<int64_t> freed;
};
struct Account {
  Statistic bytes;
  Statistic requested_bytes;
  Statistic allocations;
  std::atomic<int64_t> failures;
  std::atomic<int64_t> total;    // 0 for no limit.
  std::atomic<int64_t> allowed;  // At most `total`.
};

Account& AccountOf(c10::DeviceIndex gpu);

// These two throw torch's OutOfMemoryError. The first only asks.
void CheckRoom(c10::DeviceIndex gpu, size_t bytes);
void Charge(c10::DeviceIndex gpu, size_t bytes);
void Overdraw(c10::DeviceIndex gpu, size_t bytes);  // Charges without asking.
void Refund(c10::DeviceIndex gpu, size_t bytes);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_ACCOUNTS_H_
