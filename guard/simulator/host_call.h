// Runs the CPU kernel of an operator that was called with simulated tensors. Any thread.
#ifndef DEVGUARD_GUARD_SIMULATOR_HOST_CALL_H_
#define DEVGUARD_GUARD_SIMULATOR_HOST_CALL_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>

namespace devguard::simulator {

// `kernel` picks the CPU's kernel for dense tensors, or that for a sparse layout.
void RunHostKernel(c10::DispatchKey kernel, const c10::OperatorHandle& op,
                   torch::jit::Stack* stack);

inline void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  RunHostKernel(c10::DispatchKey::CPU, op, stack);
}

// The last two sizes of the scores of the attention that this thread is computing. A GPU's fused
// kernels never store those, so results of that shape are not charged.
inline thread_local std::array<int64_t, 2> attention_scores = {-1, -1};

// Keeps the CPU's kernels, and the operators that they call, clear of autograd and autocast.
inline c10::impl::ExcludeDispatchKeyGuard BelowAutograd() {
  return {c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
}

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_HOST_CALL_H_
