// What the check kernel and the host agree on.
#ifndef DEVGUARD_GUARD_CHECK_KERNEL_KERNEL_INTERFACE_H_
#define DEVGUARD_GUARD_CHECK_KERNEL_KERNEL_INTERFACE_H_

#include "guard/abi/elements.h"

namespace devguard {

constexpr int kCheckBlocks = 128;
constexpr int kCheckThreads = 512;

// Each block has one in pinned memory, and writes to it only if it finds a bad value.
struct BlockResult {
  Sighting sighting;
  Whole ticket;  // Of the launch. It is written last.
};

struct CheckArguments {
  Elements elements;
  Bounds bounds;
  Whole ticket;
  BlockResult* block_results;
  Whole* mark;  // Gets the ticket at the end, unless it is null. Only for a launch of one block.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CHECK_KERNEL_KERNEL_INTERFACE_H_
