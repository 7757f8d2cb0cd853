#ifndef DEVGUARD_BINDINGS_CPYTHON_POSITION_CACHE_H_
#define DEVGUARD_BINDINGS_CPYTHON_POSITION_CACHE_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "guard/base/sites.h"

namespace devguard {

// What is known of one instruction.
struct Position {
  ExpressionId expression = kNowhere;
  CodeKind kind = CodeKind::kFramework;
  bool uses_result = false;  // Set once the instruction is known to keep its result.
};

// Direct-mapped by the instruction's address. An entry is one word, so readers need no lock.
class PositionCache {
 public:
  bool Find(uintptr_t address, Position& position) const {
    const uint64_t word = words_[Index(address)].load(std::memory_order_relaxed);
    position = {static_cast<ExpressionId>((word & kValueMask) >> 3),
                static_cast<CodeKind>(word & 3), (word & 4) != 0};
    return word >> kValueBits == Tag(address);
  }

  void Store(uintptr_t address, Position position) {
    const uint64_t value = uint64_t{position.expression} << 3 | (position.uses_result ? 4U : 0U) |
                           static_cast<uint64_t>(position.kind);
    if (value <= kValueMask) words_[Index(address)] = Tag(address) << kValueBits | value;
  }

  void Forget(uintptr_t address) { words_[Index(address)] = 0; }

 private:
  // Instructions are two bytes long. With the index, the tag covers 49 bits of address.
  static constexpr int kIndexBits = 12;
  static constexpr int kValueBits = 28;
  static constexpr uint64_t kValueMask = (uint64_t{1} << kValueBits) - 1;
  static size_t Index(uintptr_t address) { return (address >> 1) % (size_t{1} << kIndexBits); }
  static uint64_t Tag(uintptr_t address) { return address >> (kIndexBits + 1); }

  std::array<std::atomic<uint64_t>, size_t{1} << kIndexBits> words_ = {};
};

inline constinit PositionCache positions;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_CPYTHON_POSITION_CACHE_H_
