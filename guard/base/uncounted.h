// Keeps devguard's own trial runs out of the ledger.
#ifndef DEVGUARD_GUARD_BASE_UNCOUNTED_H_
#define DEVGUARD_GUARD_BASE_UNCOUNTED_H_

namespace devguard {

// While it lives, this thread's copies and syncs are not counted, and its operators not checked.
class Uncounted {
 public:
  static bool Active() { return depth_ > 0; }

  Uncounted() { ++depth_; }
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted() { --depth_; }

 private:
  static inline constinit thread_local int depth_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_UNCOUNTED_H_
