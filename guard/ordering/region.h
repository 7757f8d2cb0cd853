// The bytes that an access touches. Strides count, so two columns of one matrix do not overlap.
#ifndef DEVGUARD_GUARD_ORDERING_REGION_H_
#define DEVGUARD_GUARD_ORDERING_REGION_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace devguard {

class Region {
 public:
  struct Step {
    int64_t stride;
    int64_t count;

    friend bool operator==(Step, Step) = default;
  };

  Region() = default;
  Region(int64_t begin, int64_t end) : begin_(begin), end_(end), run_(end - begin) {}
  // The elements of a tensor that has some. Strides count elements.
  Region(int64_t begin, int64_t element_bytes, absl::Span<const int64_t> sizes,
         absl::Span<const int64_t> strides);

  // Only some of these bytes, and it is unknown which, as with an index.
  Region Partly() const;
  Region Shifted(int64_t bytes) const;

  int64_t begin() const { return begin_; }
  int64_t end() const { return end_; }
  bool is_partial() const { return is_partial_; }
  bool is_contiguous() const { return steps_.empty(); }

  // Both are false in doubt.
  bool Overlaps(const Region& other) const;
  bool Contains(const Region& other) const {
    return (!is_partial_ && steps_.empty() && begin_ <= other.begin_ && other.end_ <= end_) ||
           *this == other;
  }

  friend bool operator==(const Region&, const Region&) = default;

 private:
  int64_t begin_ = 0;
  int64_t end_ = 0;
  int64_t run_ = 0;                     // This many adjacent bytes are repeated by each step.
  absl::InlinedVector<Step, 1> steps_;  // The smallest stride first.
  bool is_partial_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_REGION_H_
