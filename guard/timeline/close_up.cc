#include "guard/timeline/close_up.h"

#include <algorithm>
#include <array>

#include "guard/base/paths.h"

namespace devguard {
namespace {

constexpr size_t kCloseUpStalls = 8;
constexpr size_t kCloseUpCopies = 200;
constexpr size_t kCopiesKept = 100'000;
constexpr int64_t kCloseUpColumns = 500;

}  // namespace

void CloseUpChooser::AddCopy(const Span& span) {
  copies_.push_back(span);
  if (copies_.size() > kCopiesKept) copies_.pop_front();
}

void CloseUpChooser::AddStall(const Stall& stall) {
  latest_.push_back(stall);
  if (latest_.size() > kCloseUpStalls) latest_.pop_front();
  // The median, so that one slow start does not win.
  std::array<int64_t, kCloseUpStalls> costs{};
  std::transform(latest_.begin(), latest_.end(), costs.begin(),
                 [](const Stall& s) { return s.costs.avoidable_ns; });
  std::sort(costs.begin(), costs.end());
  if (costs[kCloseUpStalls / 2] < best_cost_) return;
  best_cost_ = costs[kCloseUpStalls / 2];
  best_.assign(latest_.begin(), latest_.end());
}

void CloseUpChooser::Take(const Coverage& kernels, const SiteTable& sites,
                          std::vector<CloseUpSpan>& picture) {
  if (best_.empty()) return;
  const int64_t begin = best_.front().span.begin;
  const int64_t end = std::max(best_.back().span.end, best_.back().gap.end);
  picture.clear();
  const auto add = [&](const char* lane, const Span& span) {
    if (span.end <= span.begin) return;
    const Site& site = sites.SiteOf(span.expression);
    picture.push_back({lane, Seconds(span.begin - begin), Seconds(span.end - span.begin),
                       span.expression == kNowhere ? "" : FileAndLine(site.file, site.line)});
  };
  for (const Stall& stall : best_) {
    add("blocked", stall.span);
    add("idle", stall.gap);
  }
  const size_t most = picture.size() + kCloseUpCopies;
  for (const Span& copy : copies_) {
    if (copy.begin >= begin && copy.end <= end && picture.size() < most) add("copies", copy);
  }
  Span run;
  for (const Span& piece : kernels.Pieces(begin, end)) {
    if (run.end == 0 || piece.begin - run.end > (end - begin) / kCloseUpColumns)
      add("kernels", std::exchange(run, piece));
    run.end = piece.end;
  }
  add("kernels", run);
  best_.clear();
}

}  // namespace devguard
