#include "guard/fix/agreement.h"

#include <algorithm>
#include <cmath>

namespace devguard {
namespace {

constexpr double kRelativeTolerance = 1e-3;
constexpr double kAbsoluteTolerance = 1e-6;

// Sums can cancel, so the tolerance follows the magnitudes.
bool DigestsAgree(const Digest& a, const Digest& b) {
  const double tolerance = kRelativeTolerance * std::min(a[2], b[2]) + kAbsoluteTolerance;
  const auto close = [&](double x, double y) {
    return x == y || (std::isnan(x) && std::isnan(y)) ||
           (std::isfinite(x - y) && std::abs(x - y) <= tolerance);
  };
  return a[0] == b[0] && std::equal(a.begin(), a.end(), b.begin(), close);
}

// Without the weighted sum, which depends on how the data was cut up.
Digest TotalOf(const std::vector<Digest>& digests) {
  Digest total{};
  for (const Digest& digest : digests) {
    for (size_t i = 0; i < 3; ++i) total[i] += digest[i];
  }
  return total;
}

bool IsSubsequence(const std::vector<Digest>& part, const std::vector<Digest>& whole) {
  size_t found = 0;
  for (const Digest& digest : whole) {
    if (found < part.size() && DigestsAgree(part[found], digest)) ++found;
  }
  return found == part.size();
}

}  // namespace

size_t CountAgreeing(const std::vector<Digest>& a, const std::vector<Digest>& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end(), DigestsAgree).first - a.begin();
}

bool AgreeInOtherPieces(const std::vector<Digest>& a, const std::vector<Digest>& b) {
  if (a.size() == b.size() || a.empty() || b.empty()) return false;
  return DigestsAgree(TotalOf(a), TotalOf(b)) || IsSubsequence(a, b) || IsSubsequence(b, a);
}

}  // namespace devguard
