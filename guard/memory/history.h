// How much GPU memory a run has used over time, and which lines had it at the worst moment.
#ifndef DEVGUARD_GUARD_MEMORY_HISTORY_H_
#define DEVGUARD_GUARD_MEMORY_HISTORY_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "guard/base/sites.h"

namespace devguard {

// torch's allocator hands out whole blocks.
inline int64_t InWholeBlocks(int64_t bytes) {
  constexpr int64_t kBlock = 512;
  return (bytes + kBlock - 1) / kBlock * kBlock;
}

// Views of one storage count as one tensor.
struct LiveMemory {
  static LiveMemory Of(const void* storage, int64_t bytes) {
    return {bytes, 1, InWholeBlocks(bytes), absl::HashOf(storage)};
  }

  void Add(const LiveMemory& more) {
    bytes += more.bytes;
    tensors += more.tensors;
    allocated_bytes += more.allocated_bytes;
    identity += more.identity;
  }

  int64_t bytes = 0;
  int64_t tensors = 0;
  int64_t allocated_bytes = 0;  // In whole blocks.
  size_t identity = 0;          // Changes when a tensor gives way to another.
};
using MemoryByOrigin = absl::flat_hash_map<ExpressionId, LiveMemory>;

struct MemoryLine {
  Site site;
  int64_t bytes = 0;
  int64_t tensors = 0;
  int64_t allocated_bytes = 0;
};

// The largest first.
std::vector<MemoryLine> MemoryByLine(const MemoryByOrigin& origins, const SiteTable& sites);

// Summed over the process's GPUs.
struct MemorySample {
  double seconds = 0;
  int64_t step = 0;
  int64_t allocated_bytes = 0;
  int64_t reserved_bytes = 0;
};

struct MemorySummary {
  int64_t peak_bytes = 0;         // The allocator's own, which also sees between the samples.
  std::vector<MemoryLine> lines;  // At the highest sample that has looked at the tensors.
  std::vector<MemorySample> samples;
  std::optional<int64_t> lines_step;  // That sample's step. Older reports lack it.
};

class MemoryHistory {
 public:
  static constexpr size_t kMaxSamples = 256;
  static constexpr size_t kMaxLines = 100;

  // Samples get rarer as the run gets longer, so that their cost vanishes.
  bool IsDue(double seconds) const;
  void Add(const MemorySample& sample, int64_t peak_bytes, const MemoryByOrigin& origins);

  // For the steps between two samples, since nobody knows in advance which step is the last. Only
  // the latest one is kept, and the summary's samples end with it.
  void SetLatest(const MemorySample& sample) { latest_ = sample; }

  // For the moment of a report, by which the program may have freed everything. That fall is no
  // part of the run, so only a sample that is at least as high as the last one is kept.
  void AddLast(const MemorySample& sample, int64_t peak_bytes, const MemoryByOrigin& origins);

  bool empty() const { return samples_.empty(); }
  MemorySummary Summarize(const SiteTable& sites) const;

 private:
  std::vector<MemorySample> samples_;
  std::optional<MemorySample> latest_;  // Later than all of those.
  MemorySample highest_;
  MemoryByOrigin at_highest_;
  int64_t peak_bytes_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_MEMORY_HISTORY_H_
