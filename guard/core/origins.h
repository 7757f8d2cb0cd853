// Which line made each tensor. Entries belong to storages, so views, detach() and
// `parameter.data = moved` need no bookkeeping of their own.
#ifndef DEVGUARD_GUARD_CORE_ORIGINS_H_
#define DEVGUARD_GUARD_CORE_ORIGINS_H_

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "guard/core/newborns.h"
#include "guard/core/sites.h"
#include "guard/core/tensor_facts.h"

namespace devguard {

struct Move {
  SpotId spot = kNowhere;
  Device source;
  Device target;
  bool discarded = false;  // The statement threw the copy away, so the tensor stayed.
};

// How the data of a CPU tensor came about, as far as uploading it is wasteful.
struct Recipe {
  enum Kind : uint8_t { kData, kConstant, kWidened, kDownloaded };

  Kind kind = kData;
  uint8_t narrow_bytes = 0;  // Of an element, before it was widened.
  bool uploaded = false;
  SpotId cause = kNowhere;  // The factory, cast or download.
  int64_t build_ns = 0;     // Zero unless builds are being timed.
};

struct Origin {
  static constexpr size_t kMaxMoves = 8;

  // Of the copy that `move` has made.
  static Origin Moved(const Origin* before, const Move& move, const char* function);

  // Keeps the latest kMaxMoves.
  void Add(const Move& move);

  SpotId made = kNowhere;
  // The factory call or move that chose the device, inherited from the inputs. kNowhere if they
  // were placed by several calls, since mending one of those would not be enough.
  SpotId placed = kNowhere;
  const char* placed_by = "";  // Static name of the function called there.
  std::shared_ptr<const std::vector<Move>> moves;
  Recipe recipe;
  bool moved_leaf = false;  // `made` is a differentiable move of a leaf.
  int8_t absent_gpu = -1;   // The ordinal that the program asked for, if another stood in for it.
  uint32_t repair_copies = 0;  // Of a parameter: how many repairs have copied it.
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
  Origin* FindOnHost(void* storage);  // Quicker, since no newborn is.

  // `storage` must be alive and absent from the table.
  Origin& Insert(void* storage) {
    ops_.watch(storage);
    return Keep(storage);
  }

  // The same for a GPU storage that is already watched. The dead go as steadily as the new come,
  // so that malloc can hand each one straight back, still in the cache.
  [[gnu::always_inline]] void Adopt(const Newborn& newborn) noexcept {
    for (int i = 0; i < 2 && newborns_.size() > 0 && ops_.unwatch_if_dead(newborns_[0].storage);
         ++i)
      newborns_.Pop();
    if (newborns_.size() == Newborns::kCapacity) [[unlikely]]
      Raise(newborns_.Pop());
    newborns_.Push(newborn);
    __builtin_prefetch(newborns_[0].storage);
    __builtin_prefetch(newborns_[1].storage);
  }

  size_t size() const;

 private:
  static constexpr size_t kNurserySize = 4;
  static constexpr size_t kFirstSweep = 256;

  Origin* Raise(const Newborn& newborn) noexcept;  // Null if memory runs out.
  Origin& Keep(void* storage);
  void Promote(void* storage, Origin&& origin);

  alignas(64) WeakStorageOps ops_;
  Newborns newborns_;
  // Most tensors die within a few calls, and never cost a hash table insertion.
  std::array<void*, kNurserySize> young_{};
  std::array<Origin, kNurserySize> young_origins_;
  size_t next_ = 0;
  absl::flat_hash_map<void*, Origin> old_;
  size_t sweep_at_ = kFirstSweep;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_ORIGINS_H_
