// The expressions that have given the GPU work since the last sync that reported no error. One of
// them has launched the kernel that fails next.
#ifndef DEVGUARD_GUARD_ASSERTS_RECENT_WORK_H_
#define DEVGUARD_GUARD_ASSERTS_RECENT_WORK_H_

#include <array>
#include <cstdint>
#include <vector>

#include "guard/base/sites.h"

namespace devguard {

// The first three run kernels that devguard cannot look into, which makes them the likeliest.
enum class WorkKind : uint8_t { kGraphReplay, kCompiled, kRawPointer, kOperator };

// Not thread-safe: callers hold the GIL. `epoch` is the number of clean syncs so far.
class RecentWork {
 public:
  struct Entry {
    ExpressionId expression;
    WorkKind kind;
  };

  // One store, because every operator pays for it. A collision loses a candidate.
  void Note(WorkKind kind, ExpressionId expression, uint32_t epoch) {
    slots_[static_cast<size_t>(kind)][expression % kSlots] = {expression, epoch};
  }

  // In the order of their kinds.
  std::vector<Entry> During(uint32_t epoch) const {
    std::vector<Entry> entries;
    for (size_t kind = 0; kind < slots_.size(); ++kind) {
      for (const Slot& slot : slots_[kind]) {
        if (slot.expression != kNowhere && slot.epoch == epoch)
          entries.push_back({slot.expression, static_cast<WorkKind>(kind)});
      }
    }
    return entries;
  }

 private:
  static constexpr size_t kSlots = 4096;
  struct Slot {
    ExpressionId expression;
    uint32_t epoch;
  };

  std::array<std::array<Slot, kSlots>, static_cast<size_t>(WorkKind::kOperator) + 1> slots_{};
};

inline constinit RecentWork recent_work;

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ASSERTS_RECENT_WORK_H_
