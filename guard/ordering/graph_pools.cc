#include "guard/ordering/graph_pools.h"

namespace devguard {

void GraphPools::Add(GraphId graph, PoolId pool, const std::vector<PoolBlock>& blocks) {
  std::vector<AddressRange> ranges;
  for (const PoolBlock& block : blocks) {
    blocks_[block.range.begin] = {block.range, block.made, graph, pool};
    written_at_.erase(block.range.begin);
    ranges.push_back(block.range);
  }
  std::ranges::sort(ranges, {}, &AddressRange::begin);
  Member& member = members_[graph] = {pool};
  for (const AddressRange range : ranges) {
    if (member.ranges.empty() || member.ranges.back().end < range.begin)
      member.ranges.push_back(range);
    member.ranges.back().end = std::max(member.ranges.back().end, range.end);
  }
  pools_[pool].push_back(graph);
}

void GraphPools::Remove(GraphId graph) {
  const auto member = members_.extract(graph);
  if (member.empty()) return;
  const PoolId pool = member.mapped().pool;
  std::erase(pools_[pool], graph);
  if (!pools_[pool].empty()) return;
  pools_.erase(pool);
  absl::erase_if(blocks_, [&](const auto& entry) {
    if (entry.second.pool == pool) written_at_.erase(entry.first);
    return entry.second.pool == pool;
  });
}

size_t GraphPools::GraphsIn(PoolId pool) const {
  const auto found = pools_.find(pool);
  return found == pools_.end() ? 0 : found->second.size();
}

const PoolBlock* GraphPools::BlockAt(int64_t address) const {
  const auto found = blocks_.find(address);
  return found == blocks_.end() ? nullptr : &found->second;
}

GraphId GraphPools::OverwriterOf(const PoolBlock& block, AddressRange part) const {
  const auto owner = members_.find(block.graph);
  const auto written = written_at_.find(block.range.begin);
  const uint64_t filled_at = std::max(owner != members_.end() ? owner->second.replayed_at : 0,
                                      written != written_at_.end() ? written->second : 0);
  const auto pool = pools_.find(block.pool);
  if (filled_at == 0 || pool == pools_.end()) return 0;
  for (const GraphId graph : pool->second) {
    const Member& other = members_.at(graph);
    if (other.replayed_at <= std::max(filled_at, forgiven_at_)) continue;
    const auto next = std::ranges::upper_bound(other.ranges, part.begin, {}, &AddressRange::end);
    if (next != other.ranges.end() && next->begin < part.end) return graph;
  }
  return 0;
}

}  // namespace devguard
