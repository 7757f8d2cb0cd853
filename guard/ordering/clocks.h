// CUDA's rules for what waits for what, as a vector clock for each stream, each event and the host.
// All threads count as one host, since the ways in which they wait for each other are not seen.
#ifndef DEVGUARD_GUARD_ORDERING_CLOCKS_H_
#define DEVGUARD_GUARD_ORDERING_CLOCKS_H_

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "guard/abi/events.h"

namespace devguard {

using StreamId = uint32_t;

// The work on one stream between two of its marks. A mark is anything that others can wait for.
struct Epoch {
  StreamId stream = 0;
  uint64_t tick = 0;  // From 1. Everything has waited for tick 0.
};

// Not thread-safe.
class Clocks {
 public:
  StreamId IdOf(const Fence& stream);
  const Fence& FenceOf(StreamId id) const { return streams_[id].fence; }
  Epoch Now(StreamId id) const { return {id, streams_[id].clock[id]}; }

  void Order(const Fence& from, const Fence& to);
  void Await(TransferEvent::Awaits what, const Fence& fence);
  // The program may have waited for the work so far in a way that was not seen.
  void Doubt();

  // The stream's first epoch that the host has not waited for.
  Epoch FirstOpen(StreamId id) const { return {id, (id < host_.size() ? host_[id] : 0) + 1}; }
  bool IsOver(Epoch epoch) const { return Covers(host_, epoch); }
  // Whether it ends before what the stream is given next.
  bool Precedes(Epoch epoch, StreamId id) const {
    return Covers(streams_[id].clock, epoch) || IsOver(epoch);
  }
  bool IsDoubted(Epoch epoch) const { return Covers(doubted_, epoch); }

 private:
  static constexpr size_t kFirstSweep = 256;

  using Clock = absl::InlinedVector<uint64_t, 4>;  // By stream. Missing entries are 0.
  struct Stream {
    Fence fence;
    Clock clock;
  };

  static bool Covers(const Clock& clock, Epoch epoch) {
    return epoch.tick <= (epoch.stream < clock.size() ? clock[epoch.stream] : 0);
  }
  static void Join(Clock& clock, const Clock& other);
  // Adds to `clock` all that the stream has been given, and starts the stream's next epoch.
  void Mark(StreamId id, Clock& clock);
  void Mark(const Fence& fence, Clock& clock);
  void DropPastEvents();

  std::vector<Stream> streams_;
  absl::flat_hash_map<uintptr_t, Clock> events_;
  size_t sweep_at_ = kFirstSweep;
  Clock host_;
  Clock doubted_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ORDERING_CLOCKS_H_
