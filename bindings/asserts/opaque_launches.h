// Notes the lines that launch kernels without an operator of torch's: graph replays, compiled code,
// and whatever asks for a GPU pointer, as Triton does.
#ifndef DEVGUARD_BINDINGS_ASSERTS_OPAQUE_LAUNCHES_H_
#define DEVGUARD_BINDINGS_ASSERTS_OPAQUE_LAUNCHES_H_

namespace devguard {

void WatchOpaqueLaunches();  // Needs the GIL, and throws.

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_OPAQUE_LAUNCHES_H_
