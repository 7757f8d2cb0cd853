#include "guard/ordering/clocks.h"

#include <algorithm>

namespace devguard {
namespace {

bool SameDevice(const Fence& a, const Fence& b) {
  return a.device == b.device || a.device == Fence::kAnyDevice || b.device == Fence::kAnyDevice;
}

// Any launch on the default stream orders all blocking streams of its device. Not all launches are
// watched, so those streams count as one.
bool Same(const Fence& a, const Fence& b) {
  if (a.type != b.type) return false;
  return a.type == Fence::kBlockingStream ? SameDevice(a, b) : a.handle == b.handle;
}

}  // namespace

StreamId Clocks::IdOf(const Fence& stream) {
  for (StreamId id = 0; id < streams_.size(); ++id) {
    if (!Same(streams_[id].fence, stream)) continue;
    if (stream.device != Fence::kAnyDevice) streams_[id].fence.device = stream.device;
    return id;
  }
  streams_.push_back({stream, Clock(streams_.size() + 1)});
  streams_.back().clock.back() = 1;
  return streams_.size() - 1;
}

void Clocks::Join(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

void Clocks::Mark(StreamId id, Clock& clock) {
  Join(clock, streams_[id].clock);
  ++streams_[id].clock[id];
}

void Clocks::Mark(const Fence& fence, Clock& clock) {
  if (fence.type == Fence::kEvent) {
    if (const auto event = events_.find(fence.handle); event != events_.end())
      Join(clock, event->second);
    return;
  }
  for (StreamId id = 0; id < streams_.size(); ++id) {
    if (Same(streams_[id].fence, fence)) Mark(id, clock);
  }
}

void Clocks::Order(const Fence& from, const Fence& to) {
  Clock mark;
  Mark(from, mark);
  if (to.type == Fence::kEvent) {
    if (events_.size() >= sweep_at_) DropPastEvents();
    events_[to.handle] = std::move(mark);  // An event that is recorded again forgets its old mark.
    return;
  }
  IdOf(to);
  for (Stream& stream : streams_) {
    if (Same(stream.fence, to)) Join(stream.clock, mark);
  }
}

void Clocks::Await(TransferEvent::Awaits what, const Fence& fence) {
  if (what == TransferEvent::kFence) return Mark(fence, host_);
  for (StreamId id = 0; what == TransferEvent::kDevice && id < streams_.size(); ++id) {
    if (SameDevice(streams_[id].fence, fence)) Mark(id, host_);
  }
}

void Clocks::Doubt() {
  for (StreamId id = 0; id < streams_.size(); ++id) Mark(id, doubted_);
}

void Clocks::DropPastEvents() {
  absl::erase_if(events_, [this](const auto& event) {
    for (StreamId id = 0; id < event.second.size(); ++id) {
      if (!IsOver({id, event.second[id]})) return false;
    }
    return true;
  });
  sweep_at_ = std::max(kFirstSweep, 2 * events_.size());
}

}  // namespace devguard
