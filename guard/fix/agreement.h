// Whether two runs of a program have computed the same values.
#ifndef DEVGUARD_GUARD_FIX_AGREEMENT_H_
#define DEVGUARD_GUARD_FIX_AGREEMENT_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace devguard {

// A number, or the elements of an array in row-major order.
struct Sample {
  int64_t size = 0;
  // The relative error that rounding can explain. Zero for integers, which must be equal.
  double precision = 0;
  double last_digit = 0;             // What the last digit of a printed number is worth.
  std::optional<uint32_t> checksum;  // Of all elements, if they were cheap to get.
  // Each is an int64 or a double. Either all of them, or those at the first SamplePositions().
  std::string elements;
};

// Distinct positions that spread evenly, also over the rows and columns of a matrix.
std::vector<int64_t> SamplePositions(int64_t size, int64_t count);

struct Mismatch {
  size_t index = 0;       // Of the sample.
  int64_t position = -1;  // Of the element, if one is to blame.
  std::string expected;   // Both are empty if only the checksums differ.
  std::string found;
};

// The first difference among the samples that both have. `leeway` scales what rounding may explain.
std::optional<Mismatch> FindMismatch(const std::vector<Sample>& expected,
                                     const std::vector<Sample>& found, double leeway = 1);

// For runs that read the same data in other pieces. One may read a stack instead of its rows. Or it
// reads each value a few times, as numpy and scikit-learn do with tensors but not with arrays.
bool AgreeInOtherPieces(const std::vector<Sample>& a, const std::vector<Sample>& b);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_FIX_AGREEMENT_H_
