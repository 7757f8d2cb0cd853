// DDP times its steps with CUDA's own events, which the simulated GPU does not have.
#ifndef DEVGUARD_GUARD_SIMULATOR_DDP_TIMER_H_
#define DEVGUARD_GUARD_SIMULATOR_DDP_TIMER_H_

namespace devguard::simulator {

void ReplaceDdpTimer();

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_DDP_TIMER_H_
