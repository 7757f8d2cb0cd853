// Operators that the CPU's kernel cannot stand in for: those that transfer data, and those for
// which torch takes a CUDA-only path.
#ifndef DEVGUARD_GUARD_SIMULATOR_KERNELS_H_
#define DEVGUARD_GUARD_SIMULATOR_KERNELS_H_

#include <ATen/core/boxing/KernelFunction.h>

#include <vector>

namespace devguard::simulator {

struct OwnKernel {
  const char* name;
  const char* overload;
  c10::BoxedKernel::BoxedKernelFunction* run;
  // Made of differentiable operators, so that it replaces torch's derivative too.
  bool composite;
};

c10::ArrayRef<OwnKernel> OwnKernels();

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_KERNELS_H_
