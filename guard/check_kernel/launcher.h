// Launches the check kernel through the CUDA driver that the program has loaded.
#ifndef DEVGUARD_GUARD_CHECK_KERNEL_LAUNCHER_H_
#define DEVGUARD_GUARD_CHECK_KERNEL_LAUNCHER_H_

#include <chrono>
#include <cstdint>
#include <optional>

#include "guard/check_kernel/kernel_interface.h"

namespace devguard {

// A stream of torch's. Handle 0 is the default stream of the thread's context on that GPU.
struct GpuStream {
  int gpu = 0;
  uintptr_t handle = 0;
};

// Only Await() and ContextIsDead() may run on several threads at once. A failure of the
// driver costs only the answer: the operator that comes next reports it as usual.
namespace check_kernel {

// Loads the kernel, once for each GPU. That may wait for all of the GPU's work, as the first launch
// of any kernel may.
void Load(GpuStream stream);
bool NeedsLoading(int gpu);
// False while the stream is being captured into a graph, or if the kernel cannot be loaded.
bool CanLaunch(GpuStream stream);
// Tickets rise, starting at 1.
bool Launch(GpuStream stream, const Elements& elements, const Bounds& bounds, int64_t ticket);
// The same, and it lets the host see when that launch has finished.
bool LaunchAndMark(GpuStream stream, const Elements& elements, const Bounds& bounds,
                   int64_t ticket);
bool HasFinished(int64_t ticket);
// Returns whether it has finished in time. There is no wait without a limit, because the stream may
// be waiting for something that this very thread is about to do.
bool Await(GpuStream stream, int64_t ticket, std::chrono::microseconds limit);

// These two read only host memory. The first is 0 if no launch has found anything. The second takes
// its result, or a ticket that has just been awaited.
int64_t LatestTicketWithSighting();
std::optional<Sighting> SightingOf(int64_t ticket);

// Waits for the current GPU.
bool ContextIsDead();

}  // namespace check_kernel
}  // namespace devguard

#endif  // DEVGUARD_GUARD_CHECK_KERNEL_LAUNCHER_H_
