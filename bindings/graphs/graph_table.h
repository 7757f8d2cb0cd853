// The program's CUDA graphs, with the memory that each of them uses and does not own.
#ifndef DEVGUARD_BINDINGS_GRAPHS_GRAPH_TABLE_H_
#define DEVGUARD_BINDINGS_GRAPHS_GRAPH_TABLE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "bindings/cpython/python_error.h"
#include "guard/abi/locks.h"
#include "guard/ordering/graph_pools.h"
#include "guard/rules/graphs.h"

namespace devguard {

struct GraphInput {
  enum Kind : uint8_t {
    kGpuMemory,
    kHostMemory,
    kGradient,
    kWorkspace,
    kHostValue,  // The capture has read it once.
    kUnrelated,  // As far as can be seen, the graph does not depend on it.
  };
  struct Loss {
    bool is_move = false;
    ExpressionId line = kNowhere;
    uint64_t allocations = 0;    // GraphTable's count at that time.
    std::shared_ptr<void> kept;  // The memory. It must not be dropped under the table's lock.
  };

  void* storage = nullptr;  // A weak reference.
  Kind kind = kGpuMemory;
  ExpressionId use = kNowhere;
  bool writes = false;
  uintptr_t data = 0;
  int64_t bytes = 0;
  std::optional<PoolBlock> block;  // If a capture has allocated it.
  void* parameter = nullptr;       // The storage whose gradient it is. Only compared.
  // Of a host value.
  int64_t offset = 0;
  std::string value;
  bool is_operand = false;  // Of a kernel. Otherwise host code has made a number of it.

  std::optional<Loss> loss;
};

// A place in a module or an optimizer, with what it had in the capture. See slots.h.
struct GraphSlot {
  // A plain attribute turns out to be state, or only a note of the latest call's input.
  enum Kind : uint8_t { kState, kAttribute, kNote, kChild, kSetting };

  Kind kind;
  py::object owner;  // A weak reference.
  py::object table;  // The name of one of the module's dicts, the index of a group, or nothing.
  py::object key;
  int input = -1;
  int64_t elements = 0;
  py::object before;  // The number, or a weak reference to the child.
};

// It is made and destroyed with the GIL. `inputs` and `positions` need the table's lock as well.
struct Graph {
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  int PositionOf(void* storage) const {
    const auto found = positions.find(storage);
    return found == positions.end() ? -1 : found->second;
  }

  GraphId id = 0;
  ExpressionId captured = kNowhere;
  ExpressionId replayed = kNowhere;
  uint64_t replays = 0;
  PoolId pool;
  bool is_complete = false;
  bool has_loss = false;
  std::vector<GraphInput> inputs;
  absl::flat_hash_map<void*, int> positions;  // By storage.
  absl::flat_hash_map<uintptr_t, ExpressionId> blas_streams;
  std::vector<GraphSlot> slots;
  std::vector<GraphSlot> settings;
  py::object variables;  // These two are of _devguard/objects.
  py::object results;
  py::object lifeline;  // A weak reference to torch's object, whose end is this one's.

  // When all of it was last checked, and what that took.
  struct Scan {
    uint64_t replay = 0;
    uint32_t phase = 0;
    int64_t end_ns = 0;
    int64_t cost_ns = 0;
  } scan;
  // While it is stale: how many changes it has, and a finding for each line that has made any.
  struct Verdict {
    ExpressionId site;  // Nowhere stands for the replay.
    Explanation explanation;
    bool is_repaired;
  };
  size_t judged_changes = 0;
  std::vector<Verdict> verdicts;
};

class GraphTable {
 public:
  static GraphTable& Get() {
    static auto* const table = new GraphTable;
    return *table;
  }

  // These need the GIL, and take the lock themselves.
  Graph& Add(PyObject* object);
  void Remove(PyObject* object);
  Graph* Find(PyObject* object) const {
    const auto found = graphs_.find(object);
    return found == graphs_.end() ? nullptr : found->second.get();
  }
  bool empty() const { return graphs_.empty(); }

  // These two need no GIL, and take the lock themselves. The first returns whether there was any.
  bool DropKept(absl::FunctionRef<bool(const GraphInput&)> is_unwanted);
  void NoteAllocation(AddressRange range);

  // The rest needs the lock.

  // Returns the graph's entry for a live storage, which is `input` if it had none.
  GraphInput& Watch(Graph& graph, GraphInput input);
  Graph* WithId(GraphId id) const;
  absl::Span<Graph* const> UsersOf(void* storage) const;
  bool IsWrittenByAny(void* storage) const;
  void ForEach(absl::FunctionRef<void(Graph&)> visit) const;
  bool WasAllocatedAfter(int64_t address, const GraphInput::Loss& loss) const;

  Mutex mutex;
  GraphPools pools;

 private:
  static void OnRelease(void* storage, void* memory);

  absl::flat_hash_map<PyObject*, std::unique_ptr<Graph>> graphs_;
  absl::flat_hash_map<GraphId, Graph*> by_id_;
  absl::flat_hash_map<void*, absl::InlinedVector<Graph*, 1>> users_;
  GraphId latest_id_ = 0;

  // Only allocations that could have been given kept memory are noted, by their address.
  std::atomic<bool> keeps_any_ = false;
  absl::flat_hash_set<int64_t> kept_sizes_;
  absl::flat_hash_map<int64_t, uint64_t> allocated_at_;
  uint64_t allocations_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GRAPHS_GRAPH_TABLE_H_
