// The uses of GPU memory, by address. A block keeps those of its earlier tensors, so that a reuse
// is judged when it writes. It does not matter how the old tensor was freed.
#ifndef DEVGUARD_GUARD_ORDERING_GPU_MEMORY_H_
#define DEVGUARD_GUARD_ORDERING_GPU_MEMORY_H_

#include <cstdint>
#include <memory>

#include "absl/container/btree_map.h"
#include "guard/ordering/uses.h"

namespace devguard {

struct AddressRange {
  int64_t begin = 0;
  int64_t end = 0;

  friend bool operator==(AddressRange, AddressRange) = default;
};

// Not thread-safe.
class GpuMemory {
 public:
  struct Block {
    AddressRange range;
    Maker maker;
    bool is_unwritten = false;
    bool is_free = false;  // What is left of a block whose other part has been handed out again.
    Uses uses;
  };

  Block& Allocate(AddressRange range, const Maker& maker, const Clocks& clocks);
  // The block that holds a storage. One is added if the storage is older than this table.
  Block& BlockOf(AddressRange storage, const Clocks& clocks);
  Block* BlockAt(int64_t address);

  void Clear() { blocks_.clear(); }

 private:
  static constexpr size_t kFirstSweep = 1024;

  // Makes a block of just this range, with the uses of those that it overlaps.
  Block& Carve(AddressRange range, bool frees, const Clocks& clocks);
  void DropFreeBlocks(const Clocks& clocks);

  absl::btree_map<int64_t, std::unique_ptr<Block>> blocks_;  // By their end. None overlap.
  size_t sweep_at_ = kFirstSweep;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_GPU_MEMORY_H_
