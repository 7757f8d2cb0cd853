// What CUPTI and the simulator report. Shared with the simulator, so free of abseil.
#ifndef DEVGUARD_GUARD_ABI_EVENTS_H_
#define DEVGUARD_GUARD_ABI_EVENTS_H_

#include <cstdint>

namespace devguard {

enum class TransferKind : uint8_t { kHostToDevice, kDeviceToHost, kDeviceToDevice, kPeer, kSync };
inline constexpr int kTransferKinds = 5;

// A stream or an event: something that the host or a stream can wait for.
struct Fence {
  // The default stream, the per-thread streams and those made without the non-blocking flag are
  // blocking streams.
  enum Type : uint8_t { kBlockingStream, kNonBlockingStream, kEvent };
  static constexpr uintptr_t kAnyDevice = 0;

  Type type = kBlockingStream;
  uintptr_t handle = 0;
  uintptr_t device = kAnyDevice;  // Any number that tells the devices apart.

  friend bool operator==(const Fence&, const Fence&) = default;
};

// kUnknownHost is pinned or pageable: it may have been pinned before devguard was watching.
enum class Memory : uint8_t { kDevice, kManaged, kPinned, kPageable, kUnknownHost };

// One copy or sync.
struct TransferEvent {
  // kDevice is the device of `fence`. kNothing blocks the host and promises no order.
  enum Awaits : uint8_t { kDevice, kFence, kNothing };
  enum Call : uint8_t { kAsync, kSynchronous, kBatch };
  static constexpr int64_t kUntimed = -1;

  TransferKind kind{};
  int64_t bytes = 0;
  Fence fence;  // A copy's stream, or what a sync waits for.

  // Of a copy: the side that is not plain device memory, and its address if it is one block. The
  // address is the caller's word, so check it before reading through it.
  Memory memory = Memory::kDevice;
  const void* host = nullptr;
  Call call = kAsync;

  // Of a sync.
  Awaits awaits = kFence;
  bool incidental = false;  // A side effect of another call, such as cudaFree.

  int64_t begin_ns = kUntimed;
  int64_t blocked_ns = 0;  // A sync is reported before it waits, so its time comes later.
  uint32_t correlation = 0;
  // If set, the receiver of a sync may leave the address of a Wait here. See transfers/wait.h.
  uint64_t* short_end = nullptr;
};

// What CUDA has refused because a graph was being captured. That ends the capture.
enum class CaptureRefusal : uint8_t {
  kWait,
  kQuery,
  kAllocation,
  kCapturedEvent,  // The host has asked about an event that was recorded in the capture.
  kOutsideWork,    // A captured stream was to wait for work that is not in the capture.
  kDefaultStream,  // It was to wait for the capture.
};

// Called on the thread that made the CUDA call, perhaps without the GIL. Of CUDA, it may only
// call what guard/driver does.
struct EventSink {
  void (*transfer)(const TransferEvent& event);
  // What `to` does or marks from now on comes after all that `from` has queued or marked.
  void (*order)(const Fence& from, const Fence& to);
  // The host can know without waiting that this has been reached, as after a successful query.
  void (*reached)(const Fence& fence);
};

// The simulator also has an allocator, whose addresses are not those of the data.
struct SimulatorSink : EventSink {
  void (*allocated)(uintptr_t address, int64_t bytes, const Fence& stream);
  // The block is not handed out again before this stream's work so far has ended.
  void (*released)(uintptr_t address, const Fence& stream);
  void (*capture)(const Fence& stream, bool begins);
  void (*capture_refused)(CaptureRefusal refusal);
  bool (*make_room)();  // As AccessSink's.
  // The simulator sets this. The function gives 0 for a storage that only borrows its memory.
  uintptr_t (**address_of)(void* storage);
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ABI_EVENTS_H_
