#include "guard/core/timeline_writer.h"

#include <csignal>
#include <thread>

#include "guard/core/clock.h"
#include "guard/core/reporting.h"
#include "guard/core/runtime.h"

namespace devguard {
namespace {

constexpr std::chrono::milliseconds kPeriod(200);

}  // namespace

void TimelineWriter::Open() {
  Runtime& runtime = Runtime::Get();
  const std::string& pattern = runtime.options().timeline;
  if (pattern.empty() || get() != nullptr || !runtime.Works(Part::kTimeline)) return;
  const std::lock_guard lock(mutex_);
  if (pattern_ == pattern) return;
  pattern_ = pattern;
  open_ =
      &timelines_.emplace_back(OutputPath(kTimelineOutput, pattern), DescribeThisProcess().Label(),
                               runtime.sites(), runtime.ledger());
  // Signals belong to the program's threads, and a new thread inherits this mask.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread(&TimelineWriter::Run, this, get()).detach();
  } catch (const std::system_error& failure) {
    open_ = nullptr;
    runtime.Fail(Part::kTimeline, failure.what());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void TimelineWriter::SetSource(Flush flush) {
  const std::lock_guard lock(mutex_);
  if (flush_ != nullptr && flush_ != flush) SettleLocked(true, true);
  flush_ = flush;
}

void TimelineWriter::Settle() {
  const std::lock_guard lock(mutex_);
  SettleLocked(true, false);
}

void TimelineWriter::Close() {
  const std::lock_guard lock(mutex_);
  SettleLocked(true, true);
  open_ = nullptr;
}

void TimelineWriter::FollowOptions() {
  const std::lock_guard lock(mutex_);
  if (pattern_ == Runtime::Get().options().timeline) return;
  SettleLocked(true, true);
  open_ = nullptr;
  pattern_.clear();
}

std::optional<TimelineSummary> TimelineWriter::Summary() {
  const std::lock_guard lock(mutex_);
  return timelines_.empty() ? std::nullopt : std::optional(timelines_.back().Summary());
}

void TimelineWriter::SettleLocked(bool last, bool closing) {
  Timeline* timeline = get();
  if (timeline == nullptr) return;
  absl::Status status;
  try {
    status = timeline->Settle(flush_ != nullptr ? flush_(closing) : NowNs(), last);
  } catch (const std::exception& failure) {
    status = absl::InternalError(failure.what());
  }
  if (status.ok()) return;
  open_ = nullptr;
  Runtime::Get().Fail(Part::kTimeline, status.message());
}

void TimelineWriter::Run(const Timeline* timeline) {
  for (;;) {
    std::this_thread::sleep_for(kPeriod);
    const std::lock_guard lock(mutex_);
    if (get() != timeline) return;
    SettleLocked(false, false);
  }
}

}  // namespace devguard
