// What is known of the values in one GPU storage, so that most checks need no look at the GPU. It
// may be out of date, so it only decides whether to look, and never that a value is bad.
#ifndef DEVGUARD_GUARD_ASSERTS_KNOWN_VALUES_H_
#define DEVGUARD_GUARD_ASSERTS_KNOWN_VALUES_H_

#include <array>
#include <cstdint>
#include <optional>

#include "guard/abi/elements.h"
#include "guard/abi/tensor_facts.h"
#include "guard/base/sites.h"

namespace devguard {

// These two read host memory.
std::optional<Sighting> FindOutOfBounds(const Elements& elements, const Bounds& bounds);

// With the second value from each end, because the outermost may be a loss's ignore_index.
struct ValueRange {
  static ValueRange Of(const Elements& elements);

  bool IsInside(const Bounds& bounds) const;

  double lowest = 0;
  double second_lowest = 0;
  double second_highest = 0;
  double highest = 0;
};

struct Upload {
  ExpressionId expression = kNowhere;
  Extent extent;
  std::optional<ValueRange> range;
};

class KnownValues {
 public:
  KnownValues(int64_t version, ElementType type) : version_(version), type_(type) {}

  // False once the tensor has been written to.
  bool Describes(int64_t version, ElementType type) const {
    return version == version_ && type == type_;
  }
  bool WasUploaded(Extent extent) const;
  bool NeedsNoLook(Extent extent, const Bounds& bounds) const;
  // Keeps the latest few.
  void NoteLook(Extent extent, const Bounds& bounds);

  std::optional<Upload> upload;

 private:
  struct Look {
    Extent extent;
    Bounds bounds;
  };

  int64_t version_;
  ElementType type_;
  std::array<Look, 4> looks_{};
  size_t next_look_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ASSERTS_KNOWN_VALUES_H_
