// The one state that all ways in share.
#ifndef DEVGUARD_GUARD_CORE_RUNTIME_H_
#define DEVGUARD_GUARD_CORE_RUNTIME_H_

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "guard/core/baseline.h"
#include "guard/core/budget.h"
#include "guard/core/clock.h"
#include "guard/core/findings.h"
#include "guard/core/in_flight.h"
#include "guard/core/ledger.h"
#include "guard/core/options.h"
#include "guard/core/report.h"
#include "guard/core/sites.h"
#include "guard/core/timeline_writer.h"

namespace devguard {

// What can be switched off on its own after a failure inside devguard.
enum class Part : uint8_t {
  kGuard,
  kHints,
  kOrigins,
  kTransfers,
  kReportFile,
  kTimeline,
  kSilentFaults
};

// Thread-safe, and never destroyed: hooks may run on other threads while the process exits.
class Runtime {
 public:
  [[gnu::always_inline]] static Runtime& Get() {
    static auto* const runtime = new Runtime;
    return *runtime;
  }

  const Options& options() const { return *options_.load(std::memory_order_acquire); }
  void SetOptions(const Options& options);

  SiteTable& sites() { return sites_; }
  FindingStore& findings() { return run_->findings; }
  Ledger& ledger() { return run_->ledger; }
  InFlight& in_flight() { return run_->in_flight; }
  Accounts& accounts() { return run_->accounts; }
  TimelineWriter& timeline_writer() { return run_->timeline_writer; }
  Timeline* timeline() const { return run_->timeline_writer.get(); }
  int64_t start_ns() const { return run_->start_ns; }

  // The worker's name and the GPU, as far as a launcher's adapter has found them.
  Process role() const;
  void SetRole(Process role);

  bool Works(Part part) const { return (failed_.load(std::memory_order_relaxed) & Bit(part)) == 0; }
  // Prints one line, the first time.
  void Fail(Part part, absl::string_view cause) noexcept;
  // Only the report says it.
  void NoteGap(Part part, absl::string_view reason);

  std::vector<Gap> gaps() const;

  void MarkSimulated() { simulated_ = true; }
  bool simulated() const { return simulated_; }

  // A strict finding must fail the run even if a handler further out swallows its exception.
  void CountStrictFailure(const std::string& note);
  int strict_failures() const { return run_->strict_failures; }
  // For a test runner, which fails the test instead of the run. Returns the first few notes.
  std::vector<std::string> TakeStrictFailures();

  Baseline& baseline() { return baseline_; }

 private:
  // What a forked child abandons, together with any lock that another thread held in it.
  struct Run {
    int64_t start_ns = NowNs();
    FindingStore findings;
    Ledger ledger;
    InFlight in_flight;
    Accounts accounts;
    TimelineWriter timeline_writer;
    std::atomic<int> strict_failures = 0;
    std::mutex mutex;  // Of the next three.
    std::vector<std::string> strict_notes;
    Process role;
    std::vector<Gap> gaps;
    const Run* parent = nullptr;
  };
  // Readers hold plain references, so older options are kept.
  struct KeptOptions : Options {
    const KeptOptions* older = nullptr;
  };

  Runtime();
  static unsigned Bit(Part part) { return 1U << static_cast<unsigned>(part); }

  std::atomic<const KeptOptions*> options_ = new KeptOptions;
  SiteTable sites_;
  Baseline baseline_;
  Run* run_ = new Run;
  std::atomic<unsigned> failed_ = 0;
  std::atomic<bool> simulated_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_RUNTIME_H_
