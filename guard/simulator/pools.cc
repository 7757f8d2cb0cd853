#include "guard/simulator/pools.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "guard/abi/locks.h"
#include "guard/simulator/captures.h"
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
    Pool* pool = &pools.all.try_emplace(key, Pool{stream}).first->second;
    if (pool->by_size.empty() || pool->by_size.rbegin()->first < bytes_) {
      lock.unlock();
      CheckNewMemory();
      lock.lock();
      const size_t segment = is_small ? kSmallSegment : std::max(bytes_, kLargeSegment);
      pool->Add(pools.next_segment, segment);
      pools.next_segment += segment + kBlockStep;  // The gap keeps segments from merging.
    }
    pool_ = pool;
    address_ = pool_->by_size.lower_bound({bytes_, 0})->second;
    if (const size_t rest = pool_->Remove(address_) - bytes_) pool_->Add(address_ + bytes_, rest);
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
