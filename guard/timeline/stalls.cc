#include "guard/timeline/stalls.h"

#include <algorithm>

namespace devguard {
namespace {

// Idle time is blamed on a stall for this long after it, unless another stall comes first.
constexpr int64_t kMaxAftermathNs = 5'000'000'000;

}  // namespace

void Coverage::Add(int64_t begin, int64_t end) {
  if (!pieces_.empty() && begin <= pieces_.back().end) {
    pieces_.back().end = std::max(pieces_.back().end, end);
    return;
  }
  pieces_.push_back({begin, end, Before(begin)});
  if (pieces_.size() > kMaxPieces) pieces_.pop_front();
}

std::deque<Coverage::Piece>::const_iterator Coverage::FirstEndingAfter(int64_t time) const {
  if (time >= end()) return pieces_.end();
  return std::partition_point(pieces_.begin(), pieces_.end(),
                              [time](const Piece& piece) { return piece.end <= time; });
}

int64_t Coverage::Before(int64_t time) const {
  if (pieces_.empty()) return 0;
  const auto next = FirstEndingAfter(time);
  const Piece& piece = next == pieces_.end() ? pieces_.back() : *next;
  return piece.earlier + std::clamp(time, piece.begin, piece.end) - piece.begin;
}

Span Coverage::GapAt(int64_t time, int64_t limit) const {
  const auto next = FirstEndingAfter(time);
  if (next == pieces_.begin() || (next != pieces_.end() && next->begin <= time))
    return {time, time};
  return {std::prev(next)->end, next == pieces_.end() ? limit : std::min(next->begin, limit)};
}

std::vector<Span> Coverage::Pieces(int64_t begin, int64_t end) const {
  std::vector<Span> spans;
  for (auto piece = FirstEndingAfter(begin); piece != pieces_.end() && piece->begin < end;
       ++piece) {
    spans.push_back({std::max(piece->begin, begin), std::min(piece->end, end)});
  }
  return spans;
}

void StallAnalysis::AddKernel(const Span& span) {
  kernels_.Add(span.begin, span.end);
  busy_.Add(span.begin, span.end);
}

// Without the stall, the host would be ahead by the stall's length. But the GPU can gain no more
// than the time that it idles before the next stall. The smaller of the two is the cost.
void StallAnalysis::Settle(int64_t horizon, bool last, absl::FunctionRef<void(const Stall&)> take) {
  const auto idle = [this](int64_t begin, int64_t end) {
    return end - begin - busy_.Within(begin, end);
  };
  for (; !stalls_.empty(); stalls_.pop_front()) {
    const Span& span = stalls_.front();
    const bool has_next = stalls_.size() > 1;
    if (!has_next && !last && horizon < span.end + kMaxAftermathNs) return;
    const int64_t until =
        std::clamp(has_next ? stalls_[1].end : busy_.end(), span.end, span.end + kMaxAftermathNs);
    const int64_t blocked = span.end - span.begin;
    Stall stall{span, {.count = 1}, busy_.GapAt(span.end, until)};
    Costs::Stalls& costs = stall.costs;
    costs.kernel_wait_ns = kernels_.Within(span.begin, span.end);
    costs.copy_ns = busy_.Within(span.begin, span.end) - costs.kernel_wait_ns;
    costs.idle_before_ns =
        idle(previous_end_ == 0 ? span.begin : std::min(previous_end_, span.end), span.end);
    costs.idle_after_ns = idle(span.end, until);
    costs.idle_ns = std::min(blocked, costs.idle_after_ns);
    costs.avoidable_ns = std::min(blocked, costs.idle_after_ns + costs.copy_ns);
    stall.gap.begin = std::max({stall.gap.begin, span.begin, previous_end_});
    stall.gap.expression = span.expression;
    previous_end_ = span.end;
    take(stall);
  }
}

}  // namespace devguard
