// The one state that all ways in share.
#ifndef DEVGUARD_GUARD_PROCESS_RUNTIME_H_
#define DEVGUARD_GUARD_PROCESS_RUNTIME_H_

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "guard/base/clock.h"
#include "guard/base/options.h"
#include "guard/base/outages.h"
#include "guard/base/sites.h"
#include "guard/ordering/stream_order.h"
#include "guard/policy/findings.h"
#include "guard/report/baseline.h"
#include "guard/report/report.h"
#include "guard/timeline/timeline_writer.h"
#include "guard/transfers/ledger.h"

namespace devguard {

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
  StreamOrder& stream_order() { return run_->stream_order; }
  TimelineWriter& timeline_writer() { return run_->timeline_writer; }
  Timeline* timeline() const { return run_->timeline_writer.get(); }
  int64_t start_ns() const { return run_->start_ns; }

  // The worker's name and the GPU, as far as a launcher's adapter has found them.
  Process role() const;
  void SetRole(Process role);

  bool Works(Part part) const { return (failed_.load(std::memory_order_relaxed) & Bit(part)) == 0; }
  // Prints one line, the first time.
  void Fail(Part part, absl::string_view cause) noexcept;
  // Lists the gap in the report, and prints nothing.
  void NoteGap(Part part, absl::string_view reason);

  std::vector<Gap> gaps() const;

  Outages& outages() { return outages_; }
  // These say why strict mode or a budget cannot vouch for the time since then, or are empty. The
  // first is a whole message.
  std::string StrictBlindness(int64_t since_ns, RuleSet allowed = {}) const;
  absl::string_view BudgetBlindness(int64_t since_ns) const;
  // Whether the mode is strict, and no test runner has taken over failing the run.
  bool AnswersForStrictRun() const {
    return options().mode == Mode::kStrict && !run_->has_test_runner;
  }
  // StrictBlindness() for such a run.
  std::string UnreportedBlindness() const;
  // Strict mode needs the ledger for races alone, whose rules are about torch's tensors.
  void ExpectRaceChecks() { races_since_ns_ = NowNs(); }

  void MarkSimulated() { simulated_ = true; }
  bool simulated() const { return simulated_; }

  // A strict finding must fail the run even if a handler further out swallows its exception.
  void CountStrictFailure(const std::string& note);
  int strict_failures() const { return run_->strict_failures; }
  // The program has passed an error to sys.excepthook, as Python does with an uncaught one.
  std::atomic<bool>& has_shown_error() { return run_->has_shown_error; }
  // For a test runner, which fails the test instead of the run. Returns the first few notes.
  std::vector<std::string> TakeStrictFailures();

  Baseline& baseline() { return baseline_; }

 private:
  // The state that a forked child replaces, because another thread may have held one of its locks.
  struct Run {
    explicit Run(SiteTable& sites)
        : timeline_writer(sites, ledger,
                          [](absl::string_view cause) { Get().Fail(Part::kTimeline, cause); }) {}

    int64_t start_ns = NowNs();
    FindingStore findings;
    Ledger ledger;
    StreamOrder stream_order;
    TimelineWriter timeline_writer;
    std::atomic<int> strict_failures = 0;
    std::atomic<bool> has_shown_error = false;
    std::atomic<bool> has_test_runner = false;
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
  Run* run_ = new Run(sites_);
  Outages outages_;
  std::atomic<int64_t> races_since_ns_ = INT64_MAX;
  std::atomic<unsigned> failed_ = 0;
  std::atomic<bool> simulated_ = false;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_RUNTIME_H_
