// Launches the witness kernel through the CUDA driver that the program has loaded.
#ifndef DEVGUARD_GUARD_WITNESS_WITNESS_H_
#define DEVGUARD_GUARD_WITNESS_WITNESS_H_

#include <cstdint>
#include <optional>

#include "guard/witness/kernel_interface.h"

namespace devguard {

// A stream of torch's, which lives in its GPU's primary context.
struct GpuStream {
  int gpu = 0;
  uintptr_t handle = 0;
};

// Only AwaitStream() and ContextIsDead() may run on several threads at once. A failure of the
// driver costs only the answer: the operator that comes next reports it as usual.
namespace witness {

// False while the stream is being captured into a graph, or if the kernel cannot be loaded.
bool CanLaunch(GpuStream stream);
// Tickets rise, starting at 1.
bool Launch(GpuStream stream, const Elements& elements, const Bounds& bounds, int64_t ticket);
bool AwaitStream(GpuStream stream);

// These two read only host memory. The second is 0 if no launch has found anything.
std::optional<Sighting> SightingOf(int64_t ticket);
int64_t LatestTicketWithSighting();

// Waits for the current GPU.
bool ContextIsDead();

}  // namespace witness
}  // namespace devguard

#endif  // DEVGUARD_GUARD_WITNESS_WITNESS_H_
