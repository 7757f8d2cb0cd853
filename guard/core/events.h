// What CUPTI and the simulator report. Shared with the simulator, so free of abseil.
#ifndef DEVGUARD_GUARD_CORE_EVENTS_H_
#define DEVGUARD_GUARD_CORE_EVENTS_H_

#include <cstdint>

namespace devguard {

enum class TransferKind : uint8_t { kHostToDevice, kDeviceToHost, kDeviceToDevice, kPeer, kSync };
inline constexpr int kTransferKinds = 5;

// A stream or an event. Addresses of events never collide with the handles of streams.
using Fence = uintptr_t;

// One copy or sync.
struct TransferEvent {
  enum Awaits : uint8_t { kDevice, kStream, kEvent };
  static constexpr int64_t kUntimed = -1;

  TransferKind kind{};
  int64_t bytes = 0;
  Fence fence = 0;             // A copy's stream, or what a sync waits for.
  const void* host = nullptr;  // A copy's host side, if that is one block of `bytes`.
  Awaits awaits = kDevice;     // Of a sync.
  int64_t begin_ns = kUntimed;
  int64_t blocked_ns = 0;  // A sync is reported before it waits, so its time comes later.
  uint32_t correlation = 0;
};

// Called on the thread that made the CUDA call, perhaps without the GIL. Must not call CUDA.
struct EventSink {
  void (*transfer)(const TransferEvent& event);
  // What `to` does or marks from now on comes after all that `from` has queued or marked.
  // `replaces` is set when `to` is an event, which forgets its earlier mark.
  void (*order)(Fence from, Fence to, bool replaces);
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_EVENTS_H_
