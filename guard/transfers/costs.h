// What each expression of the program has cost, as sums that can be subtracted.
#ifndef DEVGUARD_GUARD_TRANSFERS_COSTS_H_
#define DEVGUARD_GUARD_TRANSFERS_COSTS_H_

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "guard/abi/events.h"
#include "guard/base/rule_table.h"
#include "guard/base/sites.h"

namespace devguard {

// Nothing but int64_t, here and in the nested types.
struct Costs {
  struct Transfers {
    int64_t count = 0;
    int64_t bytes = 0;
    int64_t runs = 0;   // One call that moves many tensors, such as Module.to(), counts once.
    int64_t steps = 0;  // The stretches between two backward passes in which it ran.
    int64_t timed = 0;
    int64_t blocked_ns = 0;
    int64_t lost_ns = 0;
    int64_t long_waits = 0;
    int64_t timed_on_gpu = 0;
    int64_t gpu_ns = 0;
  };
  // From the timeline. A stall is a sync, with the copy that it belongs to.
  struct Stalls {
    int64_t count = 0;
    int64_t kernel_wait_ns = 0;
    int64_t copy_ns = 0;
    int64_t idle_ns = 0;         // What the GPU would have been spared without the stall.
    int64_t idle_before_ns = 0;  // All idle time since the previous stall,
    int64_t idle_after_ns = 0;   // and until the next.
    int64_t avoidable_ns = 0;
  };
  // What the advice rules have counted.
  struct Habits {
    struct Tally {
      int64_t count = 0;
      int64_t wasted_bytes = 0;
    };
    Tally& of(Rule rule) { return tallies[AdviceIndex(rule)]; }
    const Tally& of(Rule rule) const { return tallies[AdviceIndex(rule)]; }

    std::array<Tally, std::size(kAdviceRules)> tallies;
    int64_t masks = 0;          // Indexing with a boolean mask.
    int64_t partial_masks = 0;  // Those with fewer dimensions than their tensor.
    int64_t host_indices = 0;   // Indexing of a GPU tensor with a CPU tensor or an array.
    int64_t with_cause = 0;     // Occurrences that go back to a factory, cast or download.
    int64_t timed_builds = 0;
    int64_t build_ns = 0;  // Host time that went into uploaded tensors.
  };

  Transfers& of(TransferKind kind) { return transfers[static_cast<int>(kind)]; }
  const Transfers& of(TransferKind kind) const { return transfers[static_cast<int>(kind)]; }
  int64_t blocked_ns() const;
  void Add(const Costs& other, int sign = 1);

  std::array<Transfers, kTransferKinds> transfers;
  Stalls stalls;
  Habits habits;
};

struct ExpressionCosts : Costs {
  ExpressionId cause = kNowhere;  // The factory, cast or download behind this expression's uploads.
  // Where its subscript had an index on the host: bit 0 for the whole, bit i + 1 for item i.
  uint32_t host_index_places = 0;
};

using CostTable = std::map<ExpressionId, ExpressionCosts>;

CostTable Since(CostTable now, const CostTable& earlier);

// The share of a transfer that one line of torch or of another library has made.
struct LibraryLine {
  Site site;
  int64_t count = 0;
  int64_t bytes = 0;
  std::optional<double> blocked_seconds;
  std::optional<double> lost_seconds;
};

// What was not measured is absent.
struct Transfer {
  Site site;
  TransferKind kind{};
  int64_t count = 0;
  int64_t bytes = 0;
  std::optional<double> blocked_seconds;
  std::optional<double> gpu_seconds;
  // For syncs.
  std::optional<double> kernel_wait_seconds;
  std::optional<double> copy_seconds;
  std::optional<double> idle_seconds;
  std::optional<double> lost_seconds;  // Estimated without a timeline.
  std::optional<bool> in_loop;         // False for set-up: the line ran only a few times.
  // False if all of its runs fell between the same two steps. Absent if the process does not train.
  std::optional<bool> in_training;
  std::vector<LibraryLine> inside;
};

// A wait of this length loses at most a twentieth of itself to its round trip.
inline constexpr int64_t kLongWaitNs = 500'000;

// A loss below this share of the run is not worth a reader's attention.
inline constexpr double kNotableShare = 0.02;

const char* TransferKindName(TransferKind kind);

inline double Seconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e9; }

// In the order of file, line and kind. `steps` are those that the table covers.
std::vector<Transfer> TransfersByLine(const CostTable& table, const SiteTable& sites,
                                      int64_t steps = 0);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_COSTS_H_
