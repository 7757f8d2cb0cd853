// A close-up of the timeline, a few stalls long, that fits in the report.
#ifndef DEVGUARD_GUARD_TIMELINE_CLOSE_UP_H_
#define DEVGUARD_GUARD_TIMELINE_CLOSE_UP_H_

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "guard/base/sites.h"
#include "guard/timeline/stalls.h"

namespace devguard {

struct CloseUpSpan {
  std::string lane;  // "blocked", "kernels", "copies" or "idle".
  double begin_seconds = 0;
  double seconds = 0;
  std::string place;  // "train.py:40", or empty.
};

struct TimelineSummary {
  std::string file;
  int64_t records = 0;
  int64_t lost_records = 0;
  std::vector<CloseUpSpan> picture;
};

// Keeps the stretch in which stalls lost the most time, once the program has warmed up.
class CloseUpChooser {
 public:
  void AddCopy(const Span& span);
  void AddStall(const Stall& stall);
  // Replaces `picture` if the stalls since the last call make a better one.
  void Take(const Coverage& kernels, const SiteTable& sites, std::vector<CloseUpSpan>& picture);

 private:
  std::deque<Span> copies_;
  std::deque<Stall> latest_;
  std::vector<Stall> best_;
  int64_t best_cost_ = -1;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TIMELINE_CLOSE_UP_H_
