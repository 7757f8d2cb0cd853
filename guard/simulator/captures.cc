#include "guard/simulator/captures.h"

#include <algorithm>
#include <list>
#include <map>
#include <thread>

#include "guard/abi/locks.h"
#include "guard/simulator/streams.h"

namespace devguard::simulator {
namespace {

using Progress = std::map<c10::StreamId, int64_t>;  // How much of each stream's work comes first.

struct Capture {
  std::shared_ptr<Recording> recording;
  c10::Stream origin;
  uint64_t pool;
  CaptureMode mode;
  std::thread::id thread;
  bool is_broken = false;
  std::map<c10::StreamId, Progress> streams;
  std::map<const void*, Progress> events;
};

struct Captures {
  static Captures& Get() {
    static auto* const captures = new Captures;
    return *captures;
  }

  Capture* Find(const auto& is_wanted) {
    const auto found = std::ranges::find_if(open, is_wanted);
    return found == open.end() ? nullptr : &*found;
  }
  Capture* Of(const c10::Stream& stream) {
    return Find([&](const Capture& capture) { return capture.streams.contains(stream.id()); });
  }
  Capture* Of(const void* event) {
    return Find([&](const Capture& capture) { return capture.events.contains(event); });
  }
  Capture* ForbiddingThisThread() {
    return Find([](const Capture& capture) {
      return capture.mode == CaptureMode::kGlobal || (capture.mode == CaptureMode::kThreadLocal &&
                                                      capture.thread == std::this_thread::get_id());
    });
  }

  Mutex mutex;
  std::list<Capture> open;
};

constexpr char kBroken[] = "CUDA error: operation failed due to a previous error during capture";

const char* ErrorOf(CaptureRefusal refusal) {
  switch (refusal) {
    case CaptureRefusal::kCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    case CaptureRefusal::kOutsideWork:
      return "dependency created on uncaptured work in another stream";
    case CaptureRefusal::kDefaultStream:
      return "operation would make the legacy stream depend on a capturing blocking stream";
    default:
      return "operation not permitted when stream is capturing";
  }
}

// `judge` returns the capture that refuses the call, or null, and may change the reason.
void RefuseIf(CaptureRefusal refusal, const auto& judge) {
  if (open_captures == 0) return;
  {
    const std::lock_guard lock(Captures::Get().mutex);
    Capture* capture = judge(Captures::Get(), refusal);
    if (capture == nullptr) return;
    capture->is_broken = true;
  }
  event_sink.capture_refused(refusal);
  TORCH_CHECK(false, "CUDA error: ", ErrorOf(refusal));
}

}  // namespace

void BeginCapture(std::shared_ptr<Recording> recording, uint64_t pool, CaptureMode mode) {
  const c10::Stream stream = CurrentStream(c10::kCUDA);
  TORCH_CHECK(stream.id() != 0,
              "CUDA graphs must be captured on a non-default stream. (However, after capture, "
              "it's ok to replay them on the default stream.)");
  TORCH_CHECK(!IsCapturing(stream.device()), "Cannot begin a capture during CUDA graph capture.");
  {
    const std::lock_guard lock(Captures::Get().mutex);
    Captures::Get().open.push_back({.recording = std::move(recording),
                                    .origin = stream,
                                    .pool = pool,
                                    .mode = mode,
                                    .thread = std::this_thread::get_id(),
                                    .streams = {{stream.id(), {}}}});
  }
  ++open_captures;
  event_sink.capture(FenceOf(stream), true);
}

void EndCapture(const Recording& recording) {
  const c10::Stream stream = CurrentStream(c10::kCUDA);
  std::unique_lock lock(Captures::Get().mutex);
  Capture* found = Captures::Get().Of(stream);
  TORCH_CHECK(found != nullptr && found->origin == stream && found->recording.get() == &recording,
              "Capture must end on the same stream it began on.");
  Capture capture = std::move(*found);
  Captures::Get().open.remove_if([&](const Capture& other) { return &other == found; });
  lock.unlock();
  --open_captures;
  event_sink.capture(FenceOf(stream), false);
  TORCH_CHECK(!capture.is_broken, kBroken);
  for (auto& [id, progress] : capture.streams) {
    TORCH_CHECK(capture.streams[stream.id()][id] == progress[id],
                "CUDA error: capturing stream has unjoined work");
  }
}

std::shared_ptr<Recording> RecordingOfNewWork(c10::Device device) {
  if (open_captures == 0) return nullptr;
  const c10::Stream stream = CurrentStream(device);
  const std::lock_guard lock(Captures::Get().mutex);
  Capture* capture = Captures::Get().Of(stream);
  if (capture == nullptr) return nullptr;
  TORCH_CHECK(!capture->is_broken, kBroken);
  ++capture->streams[stream.id()][stream.id()];
  return capture->recording;
}

bool IsCapturing(c10::Device device) { return PrivatePoolOf(device) != 0; }

uint64_t PrivatePoolOf(c10::Device device) {
  if (open_captures == 0) return 0;
  const c10::Stream stream = CurrentStream(device);
  const std::lock_guard lock(Captures::Get().mutex);
  const Capture* capture = Captures::Get().Of(stream);
  return capture != nullptr ? capture->pool : 0;
}

void CheckStreamCall(const c10::Stream& stream, CaptureRefusal call) {
  RefuseIf(call, [&](Captures& all, CaptureRefusal& /*refusal*/) {
    Capture* own = all.Of(stream);
    return own != nullptr ? own : all.ForbiddingThisThread();
  });
}

void CheckEventCall(const void* event, CaptureRefusal call) {
  RefuseIf(call, [&](Captures& all, CaptureRefusal& refusal) {
    Capture* own = all.Of(event);
    if (own != nullptr) refusal = CaptureRefusal::kCapturedEvent;
    return own != nullptr ? own : all.ForbiddingThisThread();
  });
}

void CheckDeviceWait() {
  RefuseIf(CaptureRefusal::kWait, [](Captures& all, CaptureRefusal& /*refusal*/) {
    return all.Find(
        [](const Capture& capture) { return capture.origin.device_index() == current_index; });
  });
}

// torch lifts the ban for the allocations of a stream that is being captured.
void CheckNewMemory() {
  RefuseIf(CaptureRefusal::kAllocation, [](Captures& all, CaptureRefusal& /*refusal*/) {
    return all.Of(CurrentStream(c10::kCUDA)) == nullptr ? all.ForbiddingThisThread() : nullptr;
  });
}

void FollowRecord(const c10::Stream& stream, const void* event) {
  if (open_captures == 0) return;
  const std::lock_guard lock(Captures::Get().mutex);
  for (Capture& capture : Captures::Get().open) capture.events.erase(event);
  if (Capture* capture = Captures::Get().Of(stream))
    capture->events[event] = capture->streams[stream.id()];
}

void FollowWait(const void* event, const c10::Stream& stream) {
  RefuseIf(CaptureRefusal::kOutsideWork, [&](Captures& all, CaptureRefusal& refusal) -> Capture* {
    Capture* capture = all.Of(event);
    if (capture == nullptr) return all.Of(stream);
    if (stream.id() == 0) return refusal = CaptureRefusal::kDefaultStream, capture;
    Progress& progress = capture->streams[stream.id()];
    for (const auto& [id, count] : capture->events[event])
      progress[id] = std::max(progress[id], count);
    return nullptr;
  });
}

}  // namespace devguard::simulator
