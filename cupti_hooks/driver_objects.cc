#include "cupti_hooks/driver_objects.h"

#include "guard/base/host_memory.h"
#include "guard/driver/driver.h"

namespace devguard {

void DriverObjects::Reset(bool complete) {
  const std::lock_guard lock(mutex_);
  complete_ = complete;
  ranges_.clear();
  latest_pinned_ = kNoAddress;
  streams_.clear();
  captures_.clear();
  capturing_ = false;
  external_events_.clear();
  has_external_events_ = false;
}

void DriverObjects::MarkIncomplete() {
  const std::lock_guard lock(mutex_);
  complete_ = false;
}

void DriverObjects::AddMemory(uintptr_t address, size_t bytes, Memory memory) {
  const std::lock_guard lock(mutex_);
  ranges_[address] = {address + bytes, memory};
}

void DriverObjects::RemoveMemory(uintptr_t address) {
  const std::lock_guard lock(mutex_);
  ranges_.erase(address);
  latest_pinned_ = kNoAddress;
}

Memory DriverObjects::FindHostMemory(uintptr_t address) const {
  const std::lock_guard lock(mutex_);
  auto range = ranges_.upper_bound(address);
  if (range == ranges_.begin() || address >= (--range)->second.end)
    return complete_ ? Memory::kPageable : Memory::kUnknownHost;
  if (range->second.memory == Memory::kPinned)
    latest_pinned_.store(address, std::memory_order_relaxed);
  return range->second.memory;
}

Memory DriverObjects::MemoryAt(uintptr_t address) const {
  const Memory memory = HostMemoryAt(address);
  if (memory == Memory::kPinned || memory == Memory::kManaged) return memory;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return IsHostReadable(reinterpret_cast<const void*>(address)) ? memory : Memory::kDevice;
}

void DriverObjects::AddStream(uintptr_t handle, bool non_blocking, uintptr_t device) {
  const std::lock_guard lock(mutex_);
  streams_[handle] = {non_blocking ? Fence::kNonBlockingStream : Fence::kBlockingStream, handle,
                      device};
}

Fence DriverObjects::FindStream(uintptr_t handle, uintptr_t current_device) {
  std::unique_lock lock(mutex_);
  if (const auto known = streams_.find(handle); known != streams_.end()) return known->second;
  lock.unlock();
  const std::optional<Fence> asked = AskAboutStream(handle);
  if (!asked) return {Fence::kBlockingStream, handle, current_device};
  lock.lock();
  return streams_[handle] = *asked;
}

void DriverObjects::BeginCapture(uintptr_t stream) {
  const std::lock_guard lock(mutex_);
  captures_[stream] = stream;
  capturing_ = true;
}

void DriverObjects::EndCapture(uintptr_t stream) {
  const std::lock_guard lock(mutex_);
  absl::erase_if(captures_, [stream](const auto& member) { return member.second == stream; });
  capturing_ = !captures_.empty();
}

bool DriverObjects::SpreadCapture(const Fence& from, const Fence& to) {
  if (!capturing_.load(std::memory_order_relaxed)) return false;
  const std::lock_guard lock(mutex_);
  const auto member = captures_.find(from.handle);
  if (member == captures_.end()) {
    if (to.type == Fence::kEvent) captures_.erase(to.handle);
    return false;
  }
  const uintptr_t capture = member->second;
  captures_[to.handle] = capture;
  return true;
}

void DriverObjects::AddExternalEvent(uintptr_t event) {
  const std::lock_guard lock(mutex_);
  external_events_.insert(event);
  has_external_events_ = true;
}

bool DriverObjects::IsExternalEvent(uintptr_t event) const {
  if (!has_external_events_.load(std::memory_order_relaxed)) return false;
  const std::lock_guard lock(mutex_);
  return external_events_.contains(event);
}

uintptr_t DriverObjects::FindCapture(uintptr_t stream) const {
  const std::lock_guard lock(mutex_);
  const auto member = captures_.find(stream);
  return member != captures_.end() ? member->second : 0;
}

}  // namespace devguard
