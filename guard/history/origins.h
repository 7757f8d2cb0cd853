// One record for each storage: its maker, its moves and its last step. Entries belong to storages,
// so views, detach() and `parameter.data = moved` need no bookkeeping of their own.
#ifndef DEVGUARD_GUARD_HISTORY_ORIGINS_H_
#define DEVGUARD_GUARD_HISTORY_ORIGINS_H_

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "guard/abi/tensor_facts.h"
#include "guard/base/sites.h"
#include "guard/history/aliasing.h"
#include "guard/history/lineage.h"
#include "guard/history/recent_results.h"
#include "guard/history/steps.h"

namespace devguard {

class KnownValues;

struct Move {
  ExpressionId expression = kNowhere;
  Device source;
  Device target;
  bool discarded = false;  // The statement threw the copy away, so the tensor stayed.
};

struct Origin {
  static constexpr size_t kMaxMoves = 8;

  // The origin of the copy that `move` has made.
  static Origin Moved(const Origin* before, const Move& move);

  // Keeps the latest kMaxMoves.
  void Add(const Move& move);

  ExpressionId made = kNowhere;
  StepId step = kNoStep;  // Of CPU memory: the latest step that has made it or written to it.
  bool is_from_host_data = false;  // A factory has filled GPU memory from a list or an array.
  std::shared_ptr<const std::vector<Move>> moves;
  std::shared_ptr<KnownValues> values;  // Of GPU memory. See guard/asserts.
  Lineage lineage;
  uint32_t edit_marks = 0;    // Under `devguard fix`. See bindings/rules/value_log.cc.
  bool checkpointed = false;  // A repair has met it inside a checkpointed function.
  bool moved_leaf = false;    // `made` is a differentiable move of a leaf.
  int8_t absent_gpu = -1;     // The ordinal that the program asked for, if another stood in for it.
  // Of state that stays on the CPU: how many repairs have copied it, and at which count it is next
  // tried whether it can move. 0 if it has never been surveyed.
  uint32_t repair_copies = 0;
  uint32_t next_survey = 0;
  Aliasing aliasing;
};

// A weak reference frees the data as usual, but keeps the address from being reused. An entry can
// therefore never be mistaken for that of a later storage.
struct WeakStorageOps {
  void (*watch)(void* storage);
  bool (*unwatch_if_dead)(void* storage);
  void (*unwatch)(void* storage);
};

// Not thread-safe: Python callers hold the GIL.
class OriginTable {
 public:
  explicit OriginTable(WeakStorageOps ops) : ops_(ops) {}
  OriginTable(const OriginTable&) = delete;
  OriginTable& operator=(const OriginTable&) = delete;
  ~OriginTable();

  // The pointer lasts until the next call of any method.
  Origin* Find(void* storage);
  Origin* FindOnHost(
      void* storage);  // Skips the queue of recent GPU results, which holds no CPU storage.

  // `storage` must be alive and absent from the table.
  Origin& Insert(void* storage) {
    ops_.watch(storage);
    return Keep(storage);
  }

  // The same for a GPU storage that is already watched. It releases up to two freed entries for
  // each one that it adds, so that malloc reuses memory that is still in the cache.
  [[gnu::always_inline]] void Adopt(const RecentResult& result) noexcept {
    for (int i = 0;
         i < 2 && recent_results_.size() > 0 && ops_.unwatch_if_dead(recent_results_[0].storage);
         ++i)
      recent_results_.Pop();
    if (recent_results_.size() == RecentResults::kCapacity) [[unlikely]]
      Expand(recent_results_.Pop());
    recent_results_.Push(result);
    __builtin_prefetch(recent_results_[0].storage);
    __builtin_prefetch(recent_results_[1].storage);
  }

  size_t size() const;
  // Also visits storages that have been freed. `visit` must leave the table alone.
  void ForEach(absl::FunctionRef<void(void* storage, ExpressionId made)> visit);
  // The same, for the latest results on a GPU.
  void ForEachRecent(absl::FunctionRef<void(const RecentResult&)> visit);

 private:
  static constexpr size_t kNurserySize = 4;
  static constexpr size_t kFirstSweep = 256;

  Origin* Expand(
      const RecentResult& result) noexcept;  // Gives it a full entry. Null if memory runs out.
  Origin& Keep(void* storage);
  void Promote(void* storage, Origin&& origin);

  alignas(64) WeakStorageOps ops_;
  RecentResults recent_results_;
  // New entries wait here before they go into the hash table, because most tensors are freed within
  // a few calls.
  std::array<void*, kNurserySize> young_{};
  std::array<Origin, kNurserySize> young_origins_;
  size_t next_ = 0;
  absl::flat_hash_map<void*, Origin> old_;
  size_t sweep_at_ = kFirstSweep;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_ORIGINS_H_
