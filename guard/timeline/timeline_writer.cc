#include "guard/timeline/timeline_writer.h"

#include <csignal>
#include <thread>
#include <utility>

#include "guard/base/clock.h"

namespace devguard {
namespace {

constexpr std::chrono::milliseconds kPeriod(200);

}  // namespace

void TimelineWriter::Open(const std::string& pattern, const std::string& path,
                          const std::string& process) {
  const std::lock_guard lock(mutex_);
  const bool was_paused = std::exchange(paused_, false);
  if (std::exchange(pattern_, pattern) != pattern) {
    timelines_.emplace_back(path, process, sites_, ledger_);
  } else if (!was_paused) {
    return;
  }
  open_ = &timelines_.back();
  if (running_) return;
  // Signals belong to the program's threads, and a new thread inherits this mask.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread(&TimelineWriter::Run, this).detach();
    running_ = true;
  } catch (const std::system_error& failure) {
    open_ = nullptr;
    fail_(failure.what());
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

void TimelineWriter::Pause() {
  const std::lock_guard lock(mutex_);
  SettleLocked(true, true);
  if (open_.exchange(nullptr) != nullptr) paused_ = true;
}

void TimelineWriter::Close() {
  const std::lock_guard lock(mutex_);
  SettleLocked(true, true);
  open_ = nullptr;
  paused_ = false;
}

void TimelineWriter::CloseUnless(const std::string& pattern) {
  const std::lock_guard lock(mutex_);
  if (pattern_ == pattern) return;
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
  fail_(status.message());
}

void TimelineWriter::Run() {
  for (;;) {
    std::this_thread::sleep_for(kPeriod);
    const std::lock_guard lock(mutex_);
    running_ = get() != nullptr;
    if (!running_) return;
    SettleLocked(false, false);
  }
}

}  // namespace devguard
