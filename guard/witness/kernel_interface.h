// What the witness kernel and the host agree on.
#ifndef DEVGUARD_GUARD_WITNESS_KERNEL_INTERFACE_H_
#define DEVGUARD_GUARD_WITNESS_KERNEL_INTERFACE_H_

#include "guard/abi/elements.h"

namespace devguard {

constexpr int kWitnessBlocks = 128;
constexpr int kWitnessThreads = 512;

// Each block has one in pinned memory, and writes to it only if it finds a bad value.
struct Testimony {
  Sighting sighting;
  Whole ticket;  // Of the launch. It is written last.
};

struct WitnessArguments {
  Elements elements;
  Bounds bounds;
  Whole ticket;
  Testimony* testimonies;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_WITNESS_KERNEL_INTERFACE_H_
