// shared-gpu: finds out which GPU a rank or worker computes on. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GPU_CHOICE_H_
#define DEVGUARD_BINDINGS_GPU_CHOICE_H_

#include <vector>

#include "bindings/python_layer.h"
#include "guard/core/job.h"
#include "guard/core/tensor_facts.h"

namespace devguard {

// Has the next results looked at, until it is clear where most of them are.
void WatchGpuChoice();

// Returns false with an exception set in strict mode.
bool NoteGpuResult(Device device);

// For a process that ends before that. Throws.
void SettleGpuChoice();

// The UUID, the visible UUIDs and the line that first used it. None until the choice is clear.
py::object ChosenGpu();

// Throws.
void FlagSharedGpu(const std::vector<GpuChoice>& choices, bool are_ranks, SpotId spot);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GPU_CHOICE_H_
