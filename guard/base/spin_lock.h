#ifndef DEVGUARD_GUARD_BASE_SPIN_LOCK_H_
#define DEVGUARD_GUARD_BASE_SPIN_LOCK_H_

#include <atomic>
#include <thread>

namespace devguard {

// For work so short that a call into the C library would cost as much.
class SpinLock {
 public:
  void lock() {
    while (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]] std::this_thread::yield();
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> taken_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_SPIN_LOCK_H_
