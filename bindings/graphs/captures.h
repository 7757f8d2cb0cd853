// Follows the work of the open captures into their graphs, and notes what stays outside.
#ifndef DEVGUARD_BINDINGS_GRAPHS_CAPTURES_H_
#define DEVGUARD_BINDINGS_GRAPHS_CAPTURES_H_

#include <list>

#include "bindings/graphs/slots.h"
#include "bindings/guard/access_feed.h"

namespace devguard {

// It is opened and closed with the GIL. What its feed changes needs the table's lock.
struct Capture {
  Graph& graph;
  uintptr_t stream;
  int thread;

  std::vector<PoolBlock> blocks;
  absl::flat_hash_set<int64_t> block_addresses;
  // Words among other libraries' kernel arguments, which may be pointers.
  absl::flat_hash_map<int64_t, ExpressionId> kernel_words;
  // Host code has read these inputs, each on this line, since the last kernel.
  std::vector<std::pair<int, SiteId>> host_reads;
  absl::flat_hash_map<uintptr_t, Work> side_work;  // The latest on each stream that has joined.
  std::vector<CaptureFault> silent_faults;         // That have not been reported.
  std::optional<CaptureFault> failure;             // The call that has ended it.

  // These only need the GIL.
  SlotOwners owners;
  absl::flat_hash_set<void*> new_host_storages;
  py::object draws;
  std::string note;  // That has been given for the failure.
};

inline std::list<Capture>& OpenCaptures() {
  static auto* const captures = new std::list<Capture>;
  return *captures;
}

// These are the GraphListener's. They take the lock, and need no GIL.
void CaptureOperator(const OperatorAccesses& op, const Work& work);
void CaptureAllocation(AddressRange range, TorchStream stream);
void CaptureKernel(const KernelLaunch& launch);
void NoteCaptureFailure(CaptureFault fault);

// Makes the graph ready for its replays. Needs the GIL.
void CompleteGraph(Capture& capture, PoolId pool);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GRAPHS_CAPTURES_H_
