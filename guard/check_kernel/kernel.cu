// Looks for values that are out of bounds, just before the operator that would assert on them.
// Pinned memory stays readable after an assert has ended the context. Run make_ptx.py after a change.
#include "guard/check_kernel/kernel_interface.h"

using devguard::Whole;

// Widens [first, last] to this thread's bad values. It reads `kAtOnce` of them before it looks at
// any, because one read at a time would leave most of the memory's bandwidth unused.
template <int kAtOnce, typename Read>
__device__ void Scan(Whole count, const devguard::Bounds& bounds, const Read& read, Whole& first,
                     Whole& last) {
  const Whole threads = static_cast<Whole>(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (Whole i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += kAtOnce * threads) {
    decltype(read(0)) values[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) values[k] = read(min(i + k * threads, count - 1));
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (i + k * threads >= count || devguard::IsInside(values[k], bounds)) continue;
      first = min(first, i + k * threads);
      last = i + k * threads;
    }
  }
}

extern "C" __global__ void devguard_check_values(const devguard::CheckArguments arguments) {
  const devguard::Elements& elements = arguments.elements;
  Whole own_first = elements.count;
  Whole own_last = -1;
  if (elements.is_contiguous && elements.type == devguard::ElementType::kInt64) {
    const auto read = [&](Whole i) { return static_cast<const Whole*>(elements.data)[i]; };
    Scan<8>(elements.count, arguments.bounds, read, own_first, own_last);
  } else {
    const auto read = [&](Whole i) { return devguard::ValueAt(elements, i); };
    Scan<1>(elements.count, arguments.bounds, read, own_first, own_last);
  }
  __shared__ Whole first;
  __shared__ Whole last;
  if (threadIdx.x == 0) first = elements.count, last = -1;
  if (__syncthreads_or(own_last >= 0)) {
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
  if (threadIdx.x == 0 && arguments.mark != nullptr) *arguments.mark = arguments.ticket;
}
