#include "guard/core/picture.h"

#include <algorithm>
#include <array>

#include "guard/core/words.h"

namespace devguard {
namespace {

constexpr size_t kPictureStalls = 8;
constexpr size_t kPictureCopies = 200;
constexpr size_t kCopiesKept = 100'000;
constexpr int64_t kPictureColumns = 500;

}  // namespace

void PictureTaker::AddCopy(const Span& span) {
  copies_.push_back(span);
  if (copies_.size() > kCopiesKept) copies_.pop_front();
}

void PictureTaker::AddStall(const Stall& stall) {
  latest_.push_back(stall);
  if (latest_.size() > kPictureStalls) latest_.pop_front();
  // The median, so that one slow start does not win.
  std::array<int64_t, kPictureStalls> costs{};
  std::transform(latest_.begin(), latest_.end(), costs.begin(),
                 [](const Stall& s) { return s.costs.avoidable_ns; });
  std::sort(costs.begin(), costs.end());
  if (costs[kPictureStalls / 2] < best_cost_) return;
  best_cost_ = costs[kPictureStalls / 2];
  best_.assign(latest_.begin(), latest_.end());
}

void PictureTaker::Take(const Coverage& kernels, const SiteTable& sites,
                        std::vector<PictureSpan>& picture) {
  if (best_.empty()) return;
  const int64_t begin = best_.front().span.begin;
  const int64_t end = std::max(best_.back().span.end, best_.back().gap.end);
  picture.clear();
  const auto add = [&](const char* lane, const Span& span) {
    if (span.end <= span.begin) return;
    const Site& site = sites.SiteOf(span.spot);
    picture.push_back({lane, Seconds(span.begin - begin), Seconds(span.end - span.begin),
                       span.spot == kNowhere ? "" : FileAndLine(site.file, site.line)});
  };
  for (const Stall& stall : best_) {
    add("blocked", stall.span);
    add("idle", stall.gap);
  }
  const size_t most = picture.size() + kPictureCopies;
  for (const Span& copy : copies_) {
    if (copy.begin >= begin && copy.end <= end && picture.size() < most) add("copies", copy);
  }
  Span run;
  for (const Span& piece : kernels.Pieces(begin, end)) {
    if (run.end == 0 || piece.begin - run.end > (end - begin) / kPictureColumns)
      add("kernels", std::exchange(run, piece));
    run.end = piece.end;
  }
  add("kernels", run);
  best_.clear();
}

}  // namespace devguard
