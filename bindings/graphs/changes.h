// Finds what has changed since a graph was captured. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GRAPHS_CHANGES_H_
#define DEVGUARD_BINDINGS_GRAPHS_CHANGES_H_

#include <vector>

#include "bindings/graphs/graph_table.h"

namespace devguard {

// Whether the writes to pools are being seen, without which no overwrite can be claimed.
inline std::atomic<bool> pools_are_watched = false;

// Tells the pools of a replay, and looks at a few of the graph's inputs and slots, other ones each
// time. Returns whether it is worth looking at all.
bool SampleAtReplay(Graph& graph);

std::vector<GraphChange> FindChanges(Graph& graph);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GRAPHS_CHANGES_H_
