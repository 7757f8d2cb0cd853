#include "guard/simulator/pools.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "guard/abi/locks.h"
#include "guard/simulator/captures.h"
#include "guard/simulator/streams.h"

namespace devguard::simulator {

// The free blocks of one stream.
class Pool {
 public:
  explicit Pool(const Fence& stream) : stream_(stream) {}

  const Fence& stream() const { return stream_; }
  bool Fits(size_t bytes) const { return !by_size_.empty() && by_size_.rbegin()->first >= bytes; }

  uintptr_t Take(size_t bytes) {
    const auto [size, end] = *by_size_.lower_bound({bytes, 0});
    Resize(by_end_.find(end), size - bytes);
    return end - size;
  }

  void Give(uintptr_t address, size_t bytes) {
    const uintptr_t end = address + bytes;
    const auto next = by_end_.upper_bound(address);
    if (next != by_end_.begin() && std::prev(next)->first == address) {
      bytes += std::prev(next)->second;
      Resize(std::prev(next), 0);
    }
    if (next != by_end_.end() && next->first - next->second == end)
      return Resize(next, next->second + bytes);
    by_end_.emplace_hint(next, end, bytes);
    by_size_.emplace(bytes, end);
  }

 private:
  using Blocks = std::map<uintptr_t, size_t>;

  // A block shrinks and grows at its start, so its entries can stay.
  void Resize(Blocks::iterator block, size_t bytes) {
    auto entry = by_size_.extract({block->second, block->first});
    if (bytes == 0) return static_cast<void>(by_end_.erase(block));
    entry.value().first = block->second = bytes;
    by_size_.insert(std::move(entry));
  }

  Fence stream_;
  Blocks by_end_;
  std::set<std::pair<size_t, uintptr_t>> by_size_;
};

namespace {

// torch's own figures.
constexpr size_t kBlockStep = 512;
constexpr size_t kLargestSmallBlock = 1 << 20;
constexpr size_t kSmallSegment = 2 << 20;
constexpr size_t kLargeSegment = 20 << 20;

struct Pools {
  static Pools& Get() {
    static auto* const pools = new Pools;
    return *pools;
  }

  Mutex mutex;
  std::map<std::tuple<uint64_t, uintptr_t, uintptr_t, bool>, Pool> all;
  std::map<uintptr_t, const Lease*> listed;
  bool lists_all = false;
  uint64_t next_serial = 1;
  uintptr_t next_segment = kSmallSegment;
};

}  // namespace

Lease::Lease(c10::Device device, c10::Storage twin)
    : twin_(std::move(twin)),
      data_bytes_(twin_.nbytes()),
      bytes_((data_bytes_ + kBlockStep - 1) / kBlockStep * kBlockStep) {
  if (bytes_ == 0) return;
  const Fence stream = CurrentFence(device);
  const bool is_small = bytes_ <= kLargestSmallBlock;
  const std::tuple key(PrivatePoolOf(device), stream.device, stream.handle, is_small);
  {
    Pools& pools = Pools::Get();
    std::unique_lock lock(pools.mutex);
    Pool* pool = &pools.all.try_emplace(key, stream).first->second;
    if (!pool->Fits(bytes_)) {
      lock.unlock();
      CheckNewMemory();
      lock.lock();
      const size_t segment = is_small ? kSmallSegment : std::max(bytes_, kLargeSegment);
      pool->Give(pools.next_segment, segment);
      pools.next_segment += segment + kBlockStep;  // The gap keeps segments from merging.
    }
    pool_ = pool;
    address_ = pool_->Take(bytes_);
    serial_ = pools.next_serial++;
    if (pools.lists_all) pools.listed[address_] = this;
  }
  event_sink.allocated(address_, static_cast<int64_t>(data_bytes_), stream);
}

Lease::~Lease() {
  if (pool_ == nullptr) return;
  for (const Fence& stream : recorded_) event_sink.released(address_, stream);
  const std::lock_guard lock(Pools::Get().mutex);
  Pools::Get().listed.erase(address_);
  pool_->Give(address_, bytes_);
}

void Lease::Record(const c10::Stream& stream) {
  const Fence fence = FenceOf(stream);
  const std::lock_guard lock(Pools::Get().mutex);
  // torch ignores the block's own stream.
  if (pool_ != nullptr && fence != pool_->stream() && std::ranges::count(recorded_, fence) == 0)
    recorded_.push_back(fence);
}

void Lease::List() {
  const std::lock_guard lock(Pools::Get().mutex);
  if (pool_ != nullptr) Pools::Get().listed[address_] = this;
}

uint64_t Lease::ListFromNowOn() {
  const std::lock_guard lock(Pools::Get().mutex);
  Pools::Get().lists_all = true;
  return Pools::Get().next_serial;
}

std::vector<std::pair<uintptr_t, c10::Storage>> Lease::Overlapping(uintptr_t address,
                                                                   size_t bytes) {
  std::vector<std::pair<uintptr_t, c10::Storage>> found;
  const std::lock_guard lock(Pools::Get().mutex);
  const auto& listed = Pools::Get().listed;
  auto at = listed.upper_bound(address);
  if (at != listed.begin()) --at;
  for (; at != listed.end() && at->first < address + bytes; ++at) {
    const Lease& lease = *at->second;
    if (at->first + lease.data_bytes_ > address && lease.twin_.nbytes() == lease.data_bytes_)
      found.emplace_back(at->first, lease.twin_);
  }
  return found;
}

}  // namespace devguard::simulator
