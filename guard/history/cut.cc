#include "guard/history/cut.h"

#include <algorithm>

namespace devguard {

// Edmonds and Karp's algorithm. Edge `e ^ 1` is the reverse of edge `e`.
std::vector<bool> MinimumCut(int vertices, const std::vector<Arc>& arcs) {
  std::vector<std::vector<size_t>> edges_from(vertices);
  std::vector<int> target;
  std::vector<int64_t> room;
  for (const auto& [from, to, price] : arcs) {
    edges_from.at(from).push_back(target.size());
    edges_from.at(to).push_back(target.size() + 1);
    target.insert(target.end(), {to, from});
    room.insert(room.end(), {price, 0});
  }
  std::vector<size_t> reached_by(vertices);
  while (true) {
    std::vector<bool> is_reached(vertices);
    is_reached.at(0) = true;
    std::vector<int> queue = {0};
    for (size_t i = 0; i < queue.size() && !is_reached.at(1); ++i) {
      for (const size_t edge : edges_from[queue[i]]) {
        if (room[edge] <= 0 || is_reached[target[edge]]) continue;
        is_reached[target[edge]] = true;
        reached_by[target[edge]] = edge;
        queue.push_back(target[edge]);
      }
    }
    if (!is_reached[1]) return is_reached;
    int64_t flow = INT64_MAX;
    for (int at = 1; at != 0; at = target[reached_by[at] ^ 1])
      flow = std::min(flow, room[reached_by[at]]);
    for (int at = 1; at != 0; at = target[reached_by[at] ^ 1]) {
      room[reached_by[at]] -= flow;
      room[reached_by[at] ^ 1] += flow;
    }
  }
}

}  // namespace devguard
