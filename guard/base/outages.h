// When a part of devguard was not looking, and why. Strict mode and budgets ask here, so that they
// never pass unchecked.
#ifndef DEVGUARD_GUARD_BASE_OUTAGES_H_
#define DEVGUARD_GUARD_BASE_OUTAGES_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "guard/base/clock.h"

namespace devguard {

// What can be switched off on its own after a failure inside devguard.
enum class Part : uint8_t {
  kGuard,
  kHints,
  kOrigins,
  kTransfers,
  kReportFile,
  kTimeline,
  kSilentFaults,
  kAsserts,
  kMemory,
  kAdapters,
};

// Thread-safe. It takes no lock, so a forked child can go on using it.
class Outages {
 public:
  void Begin(Part part, absl::string_view reason) {
    of(part).SetReason(reason);
    of(part).end_ns = kOngoing;
  }

  // For a moment only. An outage that is going on goes on.
  void Interrupt(Part part, absl::string_view reason) {
    int64_t end_ns = of(part).end_ns;
    if (end_ns == kOngoing) return;
    of(part).SetReason(reason);
    of(part).end_ns.compare_exchange_strong(end_ns, NowNs());
  }

  void End(Part part) {
    int64_t ongoing = kOngoing;
    of(part).end_ns.compare_exchange_strong(ongoing, NowNs());
  }

  // Why the part has not been looking at some time since then. Empty if it has.
  absl::string_view Since(Part part, int64_t time_ns) const {
    const Outage& outage = outages_[static_cast<size_t>(part)];
    if (outage.end_ns <= time_ns) return {};
    return outage.reason.load()->text;
  }

 private:
  static constexpr int64_t kOngoing = INT64_MAX;
  // Readers hold plain views, so older reasons are kept.
  struct Reason {
    std::string text;
    const Reason* older;
  };
  struct Outage {
    void SetReason(absl::string_view text) {
      const Reason* older = reason;
      if (older == nullptr || older->text != text) reason = new Reason{std::string(text), older};
    }

    std::atomic<const Reason*> reason = nullptr;
    std::atomic<int64_t> end_ns = INT64_MIN;
  };

  Outage& of(Part part) { return outages_[static_cast<size_t>(part)]; }

  std::array<Outage, static_cast<size_t>(Part::kAdapters) + 1> outages_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_OUTAGES_H_
