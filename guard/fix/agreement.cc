#include "guard/fix/agreement.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace devguard {
namespace {

constexpr size_t kSampledBytes = 8;
// Terms that cancel leave an element near zero with the rounding error of the others. So each
// element also gets the tolerance of this share of a typical one.
constexpr double kShareOfTypical = 0.1;
constexpr size_t kMaxReadsOfOneValue = 8;

int64_t CountOf(const Sample& sample) {
  return static_cast<int64_t>(sample.elements.size() / kSampledBytes);
}

bool IsWhole(const Sample& sample) { return CountOf(sample) == sample.size; }

template <typename Number>
Number ElementOf(const Sample& sample, int64_t index) {
  Number number;
  std::memcpy(&number, sample.elements.data() + index * kSampledBytes, sizeof number);
  return number;
}

// The median, because a mask of -1e9 would make any mean huge.
double TypicalMagnitude(const Sample& sample) {
  if (sample.precision == 0 || sample.size < 2) return 0;
  std::vector<double> magnitudes;
  for (int64_t i = 0; i < CountOf(sample); ++i) {
    const double magnitude = std::abs(ElementOf<double>(sample, i));
    if (std::isnormal(magnitude)) magnitudes.push_back(magnitude);
  }
  if (magnitudes.empty()) return 0;
  const auto middle = magnitudes.begin() + static_cast<ptrdiff_t>((magnitudes.size() - 1) / 2);
  std::ranges::nth_element(magnitudes, middle);
  return *middle;
}

std::string ElementText(const Sample& sample, int64_t index) {
  if (sample.precision == 0) return absl::StrCat(ElementOf<int64_t>(sample, index));
  const std::string text = absl::StrFormat("%.7g", ElementOf<double>(sample, index));
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

std::optional<Mismatch> CompareSamples(const Sample& a, const Sample& b, double leeway) {
  if (a.size != b.size)
    return Mismatch{0, -1, absl::StrCat(a.size, " elements"), absl::StrCat(b.size, " elements")};
  const bool are_whole = IsWhole(a) && IsWhole(b);
  const int64_t count = std::min(CountOf(a), CountOf(b));
  const std::vector<int64_t> positions = SamplePositions(a.size, are_whole ? 0 : count);
  const double precision = std::max(a.precision, b.precision);
  const double floor = precision * kShareOfTypical * TypicalMagnitude(a);
  // Rounding to the printed digits can add one of them, and a hair for the subtraction itself.
  const double digit = 1.01 * std::min(a.last_digit, b.last_digit);
  const bool same_kind = (a.precision == 0) == (b.precision == 0);
  bool are_identical = true;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = are_whole ? i : positions[i];
    const int64_t in_a = IsWhole(a) ? position : i;
    const int64_t in_b = IsWhole(b) ? position : i;
    if (same_kind && ElementOf<int64_t>(a, in_a) == ElementOf<int64_t>(b, in_b)) continue;
    are_identical = false;
    if (same_kind && precision > 0) {
      const auto x = ElementOf<double>(a, in_a);
      const auto y = ElementOf<double>(b, in_b);
      const double tolerance = precision * std::min(std::abs(x), std::abs(y)) + floor + digit;
      if (std::isnan(x) && std::isnan(y)) continue;
      if (std::isfinite(x - y) && std::abs(x - y) <= leeway * tolerance) continue;
    }
    return Mismatch{0, a.size > 1 ? position : -1, ElementText(a, in_a), ElementText(b, in_b)};
  }
  // Other rounding would show all over the sample. If it shows nowhere, a few elements have
  // changed.
  if (!are_whole && are_identical && a.checksum && b.checksum && a.checksum != b.checksum)
    return Mismatch{};
  return std::nullopt;
}

// Nothing unless all are whole and of one kind.
std::optional<Sample> Joined(const std::vector<Sample>& pieces) {
  if (pieces.empty()) return std::nullopt;
  Sample joined{.precision = pieces.front().precision};
  for (const Sample& piece : pieces) {
    if (!IsWhole(piece) || (piece.precision == 0) != (joined.precision == 0)) return std::nullopt;
    joined.size += piece.size;
    joined.elements += piece.elements;
  }
  return joined;
}

std::vector<Sample> WithoutRepeats(const std::vector<Sample>& samples) {
  std::vector<Sample> firsts;
  absl::flat_hash_set<absl::string_view> seen;
  for (const Sample& sample : samples) {
    if (seen.insert(sample.elements).second) firsts.push_back(sample);
  }
  return firsts;
}

}  // namespace

std::vector<int64_t> SamplePositions(int64_t size, int64_t count) {
  std::vector<int64_t> positions(std::min(size, count));
  auto step = static_cast<int64_t>(static_cast<double>(size) / std::numbers::phi);
  while (size > 0 && std::gcd(step, size) != 1) ++step;
  for (size_t i = 1; i < positions.size(); ++i) positions[i] = (positions[i - 1] + step) % size;
  return positions;
}

std::optional<Mismatch> FindMismatch(const std::vector<Sample>& expected,
                                     const std::vector<Sample>& found, double leeway) {
  for (size_t i = 0; i < std::min(expected.size(), found.size()); ++i) {
    if (std::optional<Mismatch> mismatch = CompareSamples(expected[i], found[i], leeway)) {
      mismatch->index = i;
      return mismatch;
    }
  }
  return std::nullopt;
}

bool AgreeInOtherPieces(const std::vector<Sample>& a, const std::vector<Sample>& b) {
  const std::optional<Sample> one = Joined(a);
  const std::optional<Sample> other = Joined(b);
  if (one && other && !CompareSamples(*one, *other, 1)) return true;
  if (std::max(a.size(), b.size()) > kMaxReadsOfOneValue * std::min(a.size(), b.size()))
    return false;
  const std::vector<Sample> distinct = WithoutRepeats(a);
  const std::vector<Sample> other_distinct = WithoutRepeats(b);
  return distinct.size() == other_distinct.size() && !FindMismatch(distinct, other_distinct);
}

}  // namespace devguard
