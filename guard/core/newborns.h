// GPU results that nothing has asked about yet. Most die within a step, and never need more.
#ifndef DEVGUARD_GUARD_CORE_NEWBORNS_H_
#define DEVGUARD_GUARD_CORE_NEWBORNS_H_

#include <array>
#include <cstdint>
#include <utility>

#include "guard/core/sites.h"

namespace devguard {

struct Newborn {
  void* storage = nullptr;
  const char* uploaded_by = nullptr;  // Static name of the function, if it came from the CPU.
  SpotId made = kNowhere;
  int8_t gpu = 0;  // Of an upload.
};

// A queue, oldest first.
class Newborns {
 public:
  static constexpr uint32_t kCapacity = 512;

  uint32_t size() const { return end_ - begin_; }
  Newborn& operator[](uint32_t index) { return slots_[(begin_ + index) % kCapacity]; }

  // There must be room.
  void Push(const Newborn& newborn) { slots_[end_++ % kCapacity] = newborn; }
  Newborn Pop() { return slots_[begin_++ % kCapacity]; }

  // The oldest takes its place.
  Newborn Remove(uint32_t index) {
    std::swap((*this)[index], (*this)[0]);
    return Pop();
  }

 private:
  uint32_t begin_ = 0;
  uint32_t end_ = 0;
  std::array<Newborn, kCapacity> slots_{};
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_NEWBORNS_H_
