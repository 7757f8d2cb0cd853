// Where the modules and optimizers that ran in a capture keep what the graph has taken from them.
// Everything here needs the GIL, and runs none of the program's code.
#ifndef DEVGUARD_BINDINGS_GRAPHS_SLOTS_H_
#define DEVGUARD_BINDINGS_GRAPHS_SLOTS_H_

#include "bindings/graphs/graph_table.h"

namespace devguard {

class SlotOwners {
 public:
  // Notes the modules whose methods are running on this thread, and the optimizers in their step.
  void NoteRunning();
  void AddSlotsTo(Graph& graph) const;

 private:
  absl::flat_hash_map<PyObject*, py::object> modules_;
  absl::flat_hash_map<PyObject*, py::object> optimizers_;
};

// Null if the owner or the entry is gone.
py::object ValueIn(const GraphSlot& slot);

// `storage` is that of the slot's input, if it has one.
bool HasChanged(const GraphSlot& slot, void* storage);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GRAPHS_SLOTS_H_
