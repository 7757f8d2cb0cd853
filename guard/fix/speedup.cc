#include "guard/fix/speedup.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace devguard {
namespace {

// A smaller gain is not worth an edit.
constexpr double kSmallestGain = 0.01;
// Student's t for a one-sided error of 1%, from kMinTimedPairs to kMaxTimedPairs. Each further pair
// gives an idle edit another chance, and these three chances add up to less than 2.5%.
constexpr double kCriticalT[] = {6.965, 4.541, 3.747};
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
  speedup.gains = mean >= kSmallestGain && speedup.median > 1;
  speedup.wins =
      speedup.gains && mean > kCriticalT[std::min(pairs, kMaxTimedPairs) - kMinTimedPairs] * error;
  speedup.is_settled =
      speedup.wins || mean < std::max(error, kSmallestGain) || pairs >= kMaxTimedPairs;
  return speedup;
}

EditGains MeasureEdits(const std::vector<std::vector<double>>& times) {
  EditGains edits;
  if (times.empty()) return edits;
  const size_t rounds = std::ranges::min(times, {}, &std::vector<double>::size).size();
  // Speed-ups multiply, so the group needs no runs of its own.
  std::vector<double> before(rounds, 1), after(rounds, 1);
  for (size_t edit = 0; edit + 1 < times.size(); ++edit) {
    const Speedup& alone = edits.alone.emplace_back(CompareTimes(times[edit], times[edit + 1]));
    if (alone.wins || !alone.gains) continue;
    edits.group.push_back(edit);
    for (size_t round = 0; round < rounds; ++round) {
      before[round] *= times[edit][round];
      after[round] *= times[edit + 1][round];
    }
  }
  edits.together = CompareTimes(before, after);
  edits.is_settled =
      edits.together.is_settled && std::ranges::all_of(edits.alone, &Speedup::is_settled);
  if (!edits.together.wins) edits.group.clear();
  return edits;
}

}  // namespace devguard
