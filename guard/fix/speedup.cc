#include "guard/fix/speedup.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace devguard {
namespace {

// A smaller gain is not worth an edit.
constexpr double kSmallestGain = 0.01;
// Student's t for a one-sided error of 2.5%, from kMinTimedPairs to kMaxTimedPairs.
constexpr double kCriticalT[] = {4.303, 3.182, 2.776};
static_assert(std::size(kCriticalT) == kMaxTimedPairs - kMinTimedPairs + 1);

}  // namespace

Speedup CompareTimes(const std::vector<double>& before, const std::vector<double>& after) {
  std::vector<double> gains;
  for (size_t i = 0; i < std::min(before.size(), after.size()); ++i)
    gains.push_back(std::log(before[i] / after[i]));
  const size_t pairs = gains.size();
  if (pairs == 0) return {};
  std::ranges::sort(gains);
  Speedup speedup{std::exp((gains[(pairs - 1) / 2] + gains[pairs / 2]) / 2),
                  std::exp(gains.front()), std::exp(gains.back())};
  if (pairs < kMinTimedPairs) return speedup;

  const auto count = static_cast<double>(pairs);
  const double mean = std::reduce(gains.begin(), gains.end()) / count;
  double squares = 0;
  for (const double gain : gains) squares += (gain - mean) * (gain - mean);
  const double error = std::sqrt(squares / (count - 1) / count);
  speedup.wins = mean >= kSmallestGain &&
                 mean > kCriticalT[std::min(pairs, kMaxTimedPairs) - kMinTimedPairs] * error;
  speedup.is_settled =
      speedup.wins || mean < std::max(error, kSmallestGain) || pairs >= kMaxTimedPairs;
  return speedup;
}

}  // namespace devguard
