// Each simulated GPU draws from a stream of its own, as a real one does, so the CPU's is untouched.
#ifndef DEVGUARD_GUARD_SIMULATOR_GENERATOR_H_
#define DEVGUARD_GUARD_SIMULATOR_GENERATOR_H_

#include <ATen/core/Generator.h>

namespace devguard::simulator {

at::Generator NewGenerator(c10::Device device);
const at::Generator& DefaultGenerator(c10::Device device);
void SetDefaultGenerator(at::Generator generator);

// The CPU generator that does the drawing. Throws for a generator of another device.
at::Generator HostGenerator(const at::Generator& generator);

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_GENERATOR_H_
