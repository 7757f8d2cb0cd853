// Whether two runs of a program have computed the same values.
#ifndef DEVGUARD_GUARD_FIX_AGREEMENT_H_
#define DEVGUARD_GUARD_FIX_AGREEMENT_H_

#include <array>
#include <cstddef>
#include <vector>

namespace devguard {

// Stands for a loss or an array: its size, its sum, the sum of its magnitudes, and a sum that
// weights each element by its position, so that a change of order shows.
using Digest = std::array<double, 4>;

// How many leading values agree, up to the rounding that differs between a CPU and a GPU.
size_t CountAgreeing(const std::vector<Digest>& a, const std::vector<Digest>& b);

// For runs that read the same data in a different number of pieces. One may read a stack instead of
// its rows. Or it reads some values again, as numpy does with tensors but not with arrays.
bool AgreeInOtherPieces(const std::vector<Digest>& a, const std::vector<Digest>& b);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_FIX_AGREEMENT_H_
