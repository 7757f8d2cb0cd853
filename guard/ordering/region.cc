#include "guard/ordering/region.h"

#include <algorithm>
#include <numeric>

namespace devguard {
namespace {

struct Pattern {
  int64_t outer_stride() const { return steps.empty() ? 0 : steps.back().stride; }
  Pattern Inner() const {
    const Region::Step outer = steps.back();
    return {begin, end - outer.stride * (outer.count - 1), steps.first(steps.size() - 1)};
  }

  int64_t begin;
  int64_t end;
  absl::Span<const Region::Step> steps;
};

int64_t FloorDivide(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

// Takes the largest stride apart, and tries those of its repetitions that are near enough.
bool Meet(Pattern a, Pattern b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  if (a.outer_stride() < b.outer_stride()) std::swap(a, b);
  if (a.steps.empty()) return true;
  const auto [stride, count] = a.steps.back();
  int64_t first = 0;
  // With equal strides, only the difference between the two repetitions matters.
  if (b.outer_stride() == stride) {
    first = 1 - b.steps.back().count;
    b = b.Inner();
  }
  a = a.Inner();
  const int64_t last = std::min(count - 1, FloorDivide(b.end - 1 - a.begin, stride));
  for (int64_t i = std::max(first, FloorDivide(b.begin - a.end, stride) + 1); i <= last; ++i) {
    if (Meet({a.begin + i * stride, a.end + i * stride, a.steps}, b)) return true;
  }
  return false;
}

}  // namespace

Region::Region(int64_t begin, int64_t element_bytes, absl::Span<const int64_t> sizes,
               absl::Span<const int64_t> strides)
    : begin_(begin), end_(begin + element_bytes), run_(element_bytes) {
  absl::InlinedVector<Step, 8> all;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && strides[i] > 0) all.push_back({strides[i] * element_bytes, sizes[i]});
  }
  std::ranges::sort(all, {}, &Step::stride);
  for (const Step& step : all) {
    end_ += step.stride * (step.count - 1);
    if (steps_.empty() && step.stride <= run_) {
      run_ = end_ - begin_;
    } else if (!steps_.empty() && step.stride == steps_.back().stride * steps_.back().count) {
      steps_.back().count *= step.count;
    } else {
      steps_.push_back(step);
    }
  }
}

Region Region::Partly() const {
  Region part = *this;
  part.is_partial_ = true;
  return part;
}

Region Region::Shifted(int64_t bytes) const {
  Region moved = *this;
  moved.begin_ += bytes;
  moved.end_ += bytes;
  return moved;
}

bool Region::Overlaps(const Region& other) const {
  if (end_ <= other.begin_ || other.end_ <= begin_) return false;
  if (is_partial_ || other.is_partial_) {
    const auto [part, whole] = is_partial_ ? std::pair(this, &other) : std::pair(&other, this);
    return !whole->is_partial_ && (whole->Contains(*part) || whole->Partly() == *part);
  }
  // x[::2] and x[1::4] miss each other at every repetition, which this shows at once.
  int64_t period = 0;
  for (const Region* region : {this, &other}) {
    for (const Step& step : region->steps_) period = std::gcd(period, step.stride);
  }
  if (period == 0) return true;
  const int64_t distance = other.begin_ - begin_;
  const int64_t shift = distance - FloorDivide(distance, period) * period;
  if (shift >= run_ && other.run_ <= period - shift) return false;
  return Meet({begin_, end_, steps_}, {other.begin_, other.end_, other.steps_});
}

}  // namespace devguard
