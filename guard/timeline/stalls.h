// Splits each stall of the host into the wait for kernels, the copy, and the time for which it
// leaves the GPU idle.
#ifndef DEVGUARD_GUARD_TIMELINE_STALLS_H_
#define DEVGUARD_GUARD_TIMELINE_STALLS_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/functional/function_ref.h"
#include "guard/base/sites.h"
#include "guard/transfers/costs.h"

namespace devguard {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;
  ExpressionId expression = kNowhere;
};

// The union of spans that come in the order of their beginnings.
class Coverage {
 public:
  void Add(int64_t begin, int64_t end);
  int64_t Within(int64_t begin, int64_t end) const { return Before(end) - Before(begin); }
  // The stretch that nothing covers around `time`, or an empty one. It ends at `limit` or before.
  Span GapAt(int64_t time, int64_t limit) const;
  std::vector<Span> Pieces(int64_t begin, int64_t end) const;
  int64_t end() const { return pieces_.empty() ? 0 : pieces_.back().end; }

 private:
  static constexpr size_t kMaxPieces = 100'000;
  struct Piece {
    int64_t begin;
    int64_t end;
    int64_t earlier;  // The total length of the earlier pieces.
  };

  std::deque<Piece>::const_iterator FirstEndingAfter(int64_t time) const;
  int64_t Before(int64_t time) const;

  std::deque<Piece> pieces_;
};

struct Stall {
  Span span;
  Costs::Stalls costs;
  Span gap;  // Where the GPU stood still because the queue had been drained.
};

class StallAnalysis {
 public:
  // In the order of their beginnings.
  void AddKernel(const Span& span);
  void AddCopy(const Span& span) { busy_.Add(span.begin, span.end); }
  // In the order of their ends.
  void AddStall(const Span& span) { stalls_.push_back(span); }

  // Everything that begins before `horizon` has been added. If `last`, no more is waited for.
  void Settle(int64_t horizon, bool last, absl::FunctionRef<void(const Stall&)> take);

  const Coverage& kernels() const { return kernels_; }

 private:
  Coverage kernels_;
  Coverage busy_;
  std::deque<Span> stalls_;
  int64_t previous_end_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TIMELINE_STALLS_H_
