// The part of stale-graph that is about results which a replay overwrites.
#ifndef DEVGUARD_BINDINGS_RULES_GRAPH_RESULTS_H_
#define DEVGUARD_BINDINGS_RULES_GRAPH_RESULTS_H_

#include "bindings/graphs/graph_table.h"
#include "guard/abi/accesses.h"

namespace devguard {

// These two come before a replay, and need the GIL. The second throws an Interruption in strict
// mode.
void WatchPoolOf(const Graph& graph);
void LookForHeldResults(Graph& graph);

// Needs no GIL.
void CheckPoolAccesses(const OperatorAccesses& op, const Work& work);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_RULES_GRAPH_RESULTS_H_
