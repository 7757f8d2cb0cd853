// The private memory of CUDA graphs. A capture frees its temporaries at once, so a later capture
// into the same pool puts its own tensors there. Each replay of the first graph then overwrites
// those.
#ifndef DEVGUARD_GUARD_ORDERING_GRAPH_POOLS_H_
#define DEVGUARD_GUARD_ORDERING_GRAPH_POOLS_H_

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "guard/ordering/gpu_memory.h"

namespace devguard {

using GraphId = int;  // From 1.
using PoolId = std::pair<uint64_t, uint64_t>;

// Memory that was allocated during a capture.
struct PoolBlock {
  AddressRange range;
  ExpressionId made = kNowhere;
  GraphId graph = 0;
  PoolId pool;
};

// Not thread-safe.
class GraphPools {
 public:
  // `blocks` are in the order of their allocation.
  void Add(GraphId graph, PoolId pool, const std::vector<PoolBlock>& blocks);
  void Remove(GraphId graph);

  size_t GraphsIn(PoolId pool) const;
  // The latest that begins there, or null.
  const PoolBlock* BlockAt(int64_t address) const;

  void OnReplay(GraphId graph) { members_[graph].replayed_at = ++now_; }
  void OnWrite(int64_t block) { written_at_[block] = std::max(written_at_[block], ++now_); }
  // A replay writes this block of another graph's, so nothing is claimed about it.
  void Exempt(int64_t block) { written_at_[block] = kAlways; }
  // Writes have gone unseen until now.
  void Forgive() { forgiven_at_ = ++now_; }

  // A graph whose replay has overwritten this part of the block since it got its values, or 0.
  GraphId OverwriterOf(const PoolBlock& block, AddressRange part) const;

 private:
  static constexpr uint64_t kAlways = UINT64_MAX;

  struct Member {
    PoolId pool;
    std::vector<AddressRange> ranges;  // Sorted, and apart.
    uint64_t replayed_at = 0;
  };

  absl::flat_hash_map<GraphId, Member> members_;
  absl::flat_hash_map<PoolId, std::vector<GraphId>> pools_;
  absl::flat_hash_map<int64_t, PoolBlock> blocks_;
  absl::flat_hash_map<int64_t, uint64_t> written_at_;
  uint64_t now_ = 0;
  uint64_t forgiven_at_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_GRAPH_POOLS_H_
