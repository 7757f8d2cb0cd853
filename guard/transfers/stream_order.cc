#include "guard/transfers/stream_order.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace devguard {
namespace {

// CUDA only says that a pageable upload "may" wait. Measured: up to 64 KiB it never does. Larger
// ones share 2 MiB of staging memory, and wait for the stream when that is full.
constexpr int64_t kNeverStagedBytes = 64 << 10;
constexpr int64_t kStagingBytes = 2 << 20;
// A call that takes this long has waited: filling the staging memory is far quicker.
constexpr int64_t kStallNs = 2'000'000;

bool SameDevice(const Fence& a, const Fence& b) {
  return a.device == b.device || a.device == Fence::kAnyDevice || b.device == Fence::kAnyDevice;
}

// Any launch on the default stream orders all blocking streams of its device. Launches are not
// watched, so those streams count as one.
bool Same(const Fence& a, const Fence& b) {
  if (a.type != b.type) return false;
  return a.type == Fence::kBlockingStream ? SameDevice(a, b) : a.handle == b.handle;
}

bool Collides(const AsyncCopy::Buffer& buffer, bool is_target, const Access& access) {
  return buffer.storage != nullptr && buffer.storage.get() == access.storage &&
         (is_target || access.writes) && buffer.extent.Overlaps(access.extent);
}

}  // namespace

[[gnu::hot]] HostWait WaitOf(const TransferEvent& copy) {
  if (copy.memory == Memory::kDevice) return {};
  if (copy.call == TransferEvent::kSynchronous) return {.stalls = true, .drains = true};
  if (copy.memory == Memory::kPinned || copy.memory == Memory::kManaged) return {};
  const bool slow = copy.blocked_ns > kStallNs;
  if (copy.call == TransferEvent::kBatch) return {.stalls = slow};
  const bool pageable = copy.memory == Memory::kPageable;
  if (copy.kind == TransferKind::kDeviceToHost) return {.stalls = pageable || slow, .drains = true};
  return {.stalls =
              (pageable && copy.bytes > kStagingBytes) || (slow && copy.bytes > kNeverStagedBytes)};
}

bool StreamOrder::Entry::Precedes(const Fence& fence) const {
  return absl::c_any_of(fences, [&](const Fence& known) { return Same(known, fence); });
}

void StreamOrder::Add(AsyncCopy copy, const Fence& stream) {
  const std::lock_guard lock(mutex_);
  if (entries_.size() == kMaxCopies) entries_.erase(entries_.begin());
  entries_.push_back({std::move(copy), {stream}});
  Summarize();
}

void StreamOrder::Order(const Fence& from, const Fence& to) {
  if (!any()) return;
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.Precedes(from)) {
      if (entry.Precedes(to)) continue;
      entry.fences.push_back(to);
      // The stream that uses the data has waited for it. A third stream could still race, but
      // watching for that would slow down correct code.
      if (to.type != Fence::kEvent) entry.copy.gpu = {};
    } else if (to.type == Fence::kEvent) {
      // An event that is recorded again forgets its earlier mark.
      entry.fences.erase(std::remove(entry.fences.begin(), entry.fences.end(), to),
                         entry.fences.end());
    }
  }
  std::erase_if(entries_, [](const Entry& entry) {
    return entry.fences.size() > kMaxFences ||
           (!entry.copy.host.storage && !entry.copy.gpu.storage);
  });
  Summarize();
}

bool StreamOrder::Await(TransferEvent::Awaits what, const Fence& fence) {
  if (!any() || what == TransferEvent::kNothing) return false;
  const auto on_device = [&](const Fence& known) {
    return known.type != Fence::kEvent && SameDevice(known, fence);
  };
  bool needed = false;
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) {
    const bool done = what == TransferEvent::kDevice ? absl::c_any_of(entry.fences, on_device)
                                                     : entry.Precedes(fence);
    needed |= done && entry.copy.host.storage && (entry.copy.download || entry.copy.reused);
    return done;
  });
  Summarize();
  return needed;
}

void StreamOrder::Forget(void* storage) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [storage](const Entry& entry) {
    return entry.copy.host.storage.get() == storage || entry.copy.gpu.storage.get() == storage;
  });
  Summarize();
}

std::optional<AsyncCopy> StreamOrder::Conflict(const Access& access) const {
  const std::lock_guard lock(mutex_);
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    const AsyncCopy& copy = entry->copy;
    const bool collides =
        Collides(copy.host, copy.download, access) || Collides(copy.gpu, !copy.download, access);
    if (collides && !(access.stream && entry->Precedes(*access.stream))) return copy;
  }
  return std::nullopt;
}

void StreamOrder::Summarize() {
  unsigned pending = 0;
  for (const Entry& entry : entries_) {
    if (entry.copy.host.storage) pending |= entry.copy.download ? kDownload : kUpload;
    if (entry.copy.gpu.storage)
      pending |= entry.fences[0].type == Fence::kBlockingStream ? kOnDefaultStream : kOnSideStream;
  }
  pending_ = pending;
}

}  // namespace devguard
