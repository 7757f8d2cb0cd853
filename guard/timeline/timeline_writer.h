// Opens and closes the timeline, and keeps it flowing from a thread of its own.
#ifndef DEVGUARD_GUARD_TIMELINE_TIMELINE_WRITER_H_
#define DEVGUARD_GUARD_TIMELINE_TIMELINE_WRITER_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "guard/timeline/timeline.h"

namespace devguard {

// Thread-safe, and never destroyed.
class TimelineWriter {
 public:
  // Has the GPU's finished records added, and returns the time before which none is missing.
  using Flush = int64_t (*)(bool last);

  // Gets the reason why the timeline has stopped.
  using Fail = void (*)(absl::string_view cause);

  TimelineWriter(SiteTable& sites, Ledger& ledger, Fail fail)
      : sites_(sites), ledger_(ledger), fail_(fail) {}

  Timeline* get() const { return open_.load(std::memory_order_acquire); }

  // Starts the file at `path`, unless one has been started for this value of the option.
  void Open(const std::string& pattern, const std::string& path, const std::string& process);
  // Flushes the present source before it is replaced. Null means none.
  void SetSource(Flush flush);
  // Brings the ledger and the file up to date.
  void Settle();
  // Takes nothing more until the next Open().
  void Pause();
  void Close();
  // Closes the file if the option now has another value.
  void CloseUnless(const std::string& pattern);

  std::optional<TimelineSummary> Summary();

 private:
  void SettleLocked(bool last, bool closing);
  void Run();

  SiteTable& sites_;
  Ledger& ledger_;
  Fail fail_;
  std::mutex mutex_;
  std::atomic<Timeline*> open_ = nullptr;
  std::deque<Timeline> timelines_;  // Callbacks may still hold one that has been closed.
  std::string pattern_;
  bool paused_ = false;
  bool running_ = false;  // The thread, which outlives a short pause.
  Flush flush_ = nullptr;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TIMELINE_TIMELINE_WRITER_H_
