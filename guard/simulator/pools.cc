#include "guard/simulator/pools.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "guard/abi/locks.h"
#include "guard/simulator/streams.h"

namespace devguard::simulator {

struct Pool {
  void Add(uintptr_t address, size_t bytes) {
    by_address[address] = bytes;
    by_size.emplace(bytes, address);
  }
  size_t Remove(uintptr_t address) {
    const size_t bytes = by_address.extract(address).mapped();
    by_size.erase({bytes, address});
    return bytes;
  }

  Fence stream;
  std::map<uintptr_t, size_t> by_address;
  std::set<std::pair<size_t, uintptr_t>> by_size;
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
  std::map<std::tuple<uintptr_t, uintptr_t, bool>, Pool> all;
  uintptr_t next_segment = kSmallSegment;
};

}  // namespace

Lease::Lease(c10::Device device, size_t bytes)
    : bytes_((bytes + kBlockStep - 1) / kBlockStep * kBlockStep) {
  if (bytes == 0) return;
  const Fence stream = CurrentFence(device);
  {
    Pools& pools = Pools::Get();
    const std::lock_guard lock(pools.mutex);
    const bool is_small = bytes_ <= kLargestSmallBlock;
    pool_ = &pools.all.try_emplace({stream.device, stream.handle, is_small}, Pool{stream})
                 .first->second;
    if (pool_->by_size.empty() || pool_->by_size.rbegin()->first < bytes_) {
      const size_t segment = is_small ? kSmallSegment : std::max(bytes_, kLargeSegment);
      pool_->Add(pools.next_segment, segment);
      pools.next_segment += segment + kBlockStep;  // The gap keeps segments from merging.
    }
    address_ = pool_->by_size.lower_bound({bytes_, 0})->second;
    if (const size_t rest = pool_->Remove(address_) - bytes_) pool_->Add(address_ + bytes_, rest);
  }
  event_sink.allocated(address_, static_cast<int64_t>(bytes), stream);
}

Lease::~Lease() {
  if (pool_ == nullptr) return;
  for (const Fence& stream : recorded_) event_sink.released(address_, stream);
  const std::lock_guard lock(Pools::Get().mutex);
  if (pool_->by_address.contains(address_ + bytes_)) bytes_ += pool_->Remove(address_ + bytes_);
  auto before = pool_->by_address.lower_bound(address_);
  if (before != pool_->by_address.begin() &&
      (--before, before->first + before->second == address_)) {
    address_ = before->first;
    bytes_ += pool_->Remove(address_);
  }
  pool_->Add(address_, bytes_);
}

void Lease::Record(const c10::Stream& stream) {
  const Fence fence = FenceOf(stream);
  const std::lock_guard lock(Pools::Get().mutex);
  // torch ignores the block's own stream.
  if (pool_ != nullptr && fence != pool_->stream && std::ranges::count(recorded_, fence) == 0)
    recorded_.push_back(fence);
}

}  // namespace devguard::simulator
