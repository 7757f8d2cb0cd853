// Takes over the CUDA slot of each operator. Everything above it in the dispatcher (autograd,
// autocast, Python modes) then behaves as it does on a real GPU.
#ifndef DEVGUARD_GUARD_SIMULATOR_OPERATORS_H_
#define DEVGUARD_GUARD_SIMULATOR_OPERATORS_H_

namespace devguard::simulator {

// May be called again after a library has added operators. Not thread-safe.
void AdoptOperators();

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_OPERATORS_H_
