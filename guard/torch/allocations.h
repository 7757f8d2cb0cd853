// Reports each block that torch's GPU allocator hands out, and each thread's current stream.
//
// It swaps allocate() in the allocator's virtual table. Unlike the allocator's own trace, that can
// be undone, runs outside its lock, and is the same for every allocator and release.
#ifndef DEVGUARD_GUARD_TORCH_ALLOCATIONS_H_
#define DEVGUARD_GUARD_TORCH_ALLOCATIONS_H_

#include <c10/core/Device.h>

#include "guard/abi/accesses.h"

namespace devguard {

// One thread at a time. Throws.
void ObserveAllocations(const AccessSink* sink);

TorchStream CurrentStreamOf(c10::Device gpu, const AccessSink& sink);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_ALLOCATIONS_H_
