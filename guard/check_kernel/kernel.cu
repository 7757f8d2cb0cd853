// Looks for values that are out of bounds, just before the operator that would assert on them.
// Pinned memory stays readable after an assert has ended the context. Run make_ptx.py after a change.
#include "guard/check_kernel/kernel_interface.h"

using devguard::Whole;

extern "C" __global__ void devguard_check_values(const devguard::CheckArguments arguments) {
  const devguard::Elements& elements = arguments.elements;
  Whole own_first = elements.count;
  Whole own_last = -1;
  const Whole threads = static_cast<Whole>(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (Whole i = blockIdx.x * blockDim.x + threadIdx.x; i < elements.count; i += threads) {
    if (devguard::IsInside(devguard::ValueAt(elements, i), arguments.bounds)) continue;
    own_first = min(own_first, i);
    own_last = i;
  }
  __shared__ Whole first;
  __shared__ Whole last;
  if (threadIdx.x == 0) first = elements.count, last = -1;
  if (!__syncthreads_or(own_last >= 0)) return;
  atomicMin(&first, own_first);
  atomicMax(&last, own_last);
  __syncthreads();
  if (threadIdx.x != 0) return;
  devguard::BlockResult& result = arguments.block_results[blockIdx.x];
  result.sighting = devguard::SightingAt(elements, first, last);
  __threadfence_system();
  result.ticket = arguments.ticket;
  __threadfence_system();
}
