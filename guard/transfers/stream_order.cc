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

StreamOrder::Epoch StreamOrder::Queue::Behind(const Fence& fence) const {
  if (Same(stream, fence)) return now;
  if (fence.type == Fence::kEvent) {
    const auto mark = events.find(fence.handle);
    return mark != events.end() ? mark->second : 0;
  }
  Epoch behind = 0;
  for (const auto& [waiting, epoch] : streams) {
    if (Same(waiting, fence)) behind = std::max(behind, epoch);
  }
  return behind;
}

bool StreamOrder::Add(const AsyncCopy& copy, const Fence& stream,
                      absl::FunctionRef<bool(void*)> is_dead) {
  std::vector<std::shared_ptr<void>> dropped;  // Once the lock is free.
  const std::lock_guard lock(mutex_);
  if (storages_.size() >= sweep_at_) {
    absl::erase_if(storages_, [&](auto& entry) {
      Watched& watched = entry.second;
      const bool is_over =
          absl::c_all_of(watched.uses, std::mem_fn(&Use::is_over)) || is_dead(entry.first);
      if (is_over) dropped.push_back(std::move(watched.storage));
      return is_over;
    });
    sweep_at_ = std::max(kFirstSweep, 2 * storages_.size());
  }
  auto known =
      absl::c_find_if(queues_, [&](const auto& queue) { return Same(queue->stream, stream); });
  if (known == queues_.end()) known = queues_.insert(known, std::make_shared<Queue>(Queue{stream}));
  Queue& queue = **known;
  queue.latest = queue.now;
  const auto add = [&](const AsyncCopy::Buffer& buffer, bool is_result) {
    return !buffer.storage ||
           AddUse(buffer,
                  {*known, queue.now, buffer.extent, {copy.expression, copy.device, is_result}});
  };
  if (copy.host.storage) {
    (copy.download ? queue.latest_download : queue.latest_upload) = queue.now;
    if (copy.download || copy.reused) queue.latest_needed = queue.now;
  }
  Summarize();
  const bool has_all = add(copy.host, copy.download);
  return add(copy.gpu, !copy.download) && has_all;
}

bool StreamOrder::AddUse(const AsyncCopy::Buffer& buffer, Use use) {
  Watched& watched = storages_[buffer.storage.get()];
  if (!watched.storage) watched.storage = buffer.storage;
  auto& uses = watched.uses;
  const auto is_alike = [&](const Use& older) {
    return older.queue == use.queue && older.copy.on_result == use.copy.on_result &&
           !older.extent.has_holes && !use.extent.has_holes;
  };
  // A buffer that is filled row by row needs one entry.
  if (Use* last = uses.empty() ? nullptr : &uses.back();
      last != nullptr && is_alike(*last) && last->epoch == use.epoch &&
      last->copy.expression == use.copy.expression && last->extent.end == use.extent.begin) {
    last->extent.end = use.extent.end;
    return true;
  }
  const auto is_outdone = [&](const Use& older) {
    return older.is_over() || (is_alike(older) && use.extent.begin <= older.extent.begin &&
                               older.extent.end <= use.extent.end);
  };
  uses.erase(std::remove_if(uses.begin(), uses.end(), is_outdone), uses.end());
  const bool has_room = uses.size() < kMaxUsesOfStorage;
  if (!has_room) uses.erase(uses.begin(), uses.begin() + kMaxUsesOfStorage / 2);
  uses.push_back(std::move(use));
  return has_room;
}

void StreamOrder::Order(const Fence& from, const Fence& to) {
  if (!any()) return;
  const std::lock_guard lock(mutex_);
  for (const auto& queue : queues_) {
    const Epoch behind = queue->Behind(from);
    if (behind == queue->now) ++queue->now;
    if (to.type == Fence::kEvent) {
      queue->events[to.handle] =
          behind;  // An event that is recorded again forgets its earlier mark.
    } else if (behind > queue->Behind(to)) {
      const auto known =
          absl::c_find_if(queue->streams, [&](const auto& entry) { return entry.first == to; });
      (known != queue->streams.end() ? *known : queue->streams.emplace_back()) = {to, behind};
    }
  }
  Summarize();
}

bool StreamOrder::Await(TransferEvent::Awaits what, const Fence& fence) {
  if (!any() || what == TransferEvent::kNothing) return false;
  const auto reached_in = [&](const Queue& queue) {
    if (what != TransferEvent::kDevice) return queue.Behind(fence);
    Epoch reached = SameDevice(queue.stream, fence) ? queue.now : 0;
    for (const auto& [waiting, epoch] : queue.streams) {
      if (SameDevice(waiting, fence)) reached = std::max(reached, epoch);
    }
    return reached;
  };
  bool needed = false;
  const std::lock_guard lock(mutex_);
  std::erase_if(queues_, [&](const std::shared_ptr<Queue>& queue) {
    const Epoch reached = reached_in(*queue);
    needed |= reached > queue->awaited && queue->latest_needed > queue->awaited;
    queue->awaited = std::max(queue->awaited, reached);
    return queue->awaited >= queue->latest;
  });
  Summarize();
  return needed;
}

void StreamOrder::Doubt() {
  if (!any()) return;
  const std::lock_guard lock(mutex_);
  for (const auto& queue : queues_) queue->doubted = queue->now++;
}

void StreamOrder::Forget(void* storage) {
  const std::lock_guard lock(mutex_);
  if (const auto watched = storages_.find(storage); watched != storages_.end())
    watched->second.uses.clear();
}

void StreamOrder::SetCurrentStream(const void* thread, const Fence& stream) {
  const std::lock_guard lock(mutex_);
  if (stream.type == Fence::kNonBlockingStream) {
    side_streams_[thread] = stream;
  } else {
    side_streams_.erase(thread);
  }
  Summarize();
}

std::optional<RacingCopy> StreamOrder::Conflict(const Access& access) const {
  const std::lock_guard lock(mutex_);
  const auto watched = storages_.find(access.storage);
  if (watched == storages_.end()) return std::nullopt;
  std::optional<RacingCopy> found;
  for (const Use& use : watched->second.uses) {
    if (use.is_over() || !(use.copy.on_result || access.writes) ||
        !use.extent.Overlaps(access.extent) ||
        (access.stream && use.queue->Behind(*access.stream) >= use.epoch))
      continue;
    const bool is_doubtful = use.epoch <= use.queue->doubted;
    if (is_doubtful && found && !found->is_doubtful) continue;
    found = use.copy;
    found->is_doubtful = is_doubtful;
  }
  return found;
}

void StreamOrder::Summarize() {
  unsigned pending = 0;
  for (const auto& queue : queues_) {
    const auto is_ahead = [&](const Fence& current) {
      return queue->Behind(current) < queue->latest;
    };
    pending |= kAnyCopy;
    if (queue->latest_upload > queue->awaited) pending |= kUpload;
    if (queue->latest_download > queue->awaited) pending |= kDownload;
    // Each thread starts on the default stream.
    if (is_ahead(Fence{}) ||
        absl::c_any_of(side_streams_, [&](const auto& entry) { return is_ahead(entry.second); }))
      pending |= kOnGpu;
  }
  pending_ = pending;
}

}  // namespace devguard
