// Chooses where tensors cross from the CPU to the GPU: a minimum cut of their history.
#ifndef DEVGUARD_GUARD_HISTORY_CUT_H_
#define DEVGUARD_GUARD_HISTORY_CUT_H_

#include <cstdint>
#include <tuple>
#include <vector>

namespace devguard {

// From, to, and the price of having the first on the CPU and the second on the GPU.
using Arc = std::tuple<int, int, int64_t>;

// Whether each vertex is on the CPU. Vertex 0 is the CPU and 1 the GPU. Of equally cheap cuts, it
// gives the one nearest to the CPU.
std::vector<bool> MinimumCut(int vertices, const std::vector<Arc>& arcs);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_CUT_H_
