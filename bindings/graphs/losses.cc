#include "bindings/graphs/losses.h"

#include "bindings/graphs/graph_table.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"
#include "cupti_hooks/driver_objects.h"

namespace devguard {
namespace {

// A program that asks for its memory back may have no further use for the graph.
constexpr int64_t kMostKeptPastEmptyCache = int64_t{64} << 20;

void* WatchedStorageOf(const Call& call) {
  void* storage = nullptr;
  ContainAll(Part::kSilentFaults, [&] {
    // The simulator's stand-in takes the object as an argument.
    PyObject* target = call.positional().size() == 2 && PyFunction_Check(call.positional()[1])
                           ? call.positional()[0]
                           : call.self();
    if (target == nullptr) return;
    void* own = IsTensor(target) ? PlaceOf(target).storage : StorageImplOf(target);
    const std::lock_guard lock(GraphTable::Get().mutex);
    if (!GraphTable::Get().UsersOf(own).empty()) storage = own;
  });
  return storage;
}

// `tensor` has the memory of the workspace, or is None.
void NoteFreedWorkspace(uintptr_t stream, PoolId pool, py::handle tensor) {
  GraphTable& table = GraphTable::Get();
  const ExpressionId line = CurrentCallerWithGil().expression;
  const TensorFacts facts =
      tensor.is_none() ? TensorFacts{} : torch.api.describe(Unwrap(tensor.ptr()));
  const std::lock_guard lock(table.mutex);
  if (table.pools.GraphsIn(pool) > 0) return;
  table.ForEach([&](Graph& graph) {
    const auto use = graph.blas_streams.find(stream);
    if (use == graph.blas_streams.end()) return;
    GraphInput input{.storage = facts.place.storage,
                     .kind = GraphInput::kWorkspace,
                     .use = use->second,
                     .bytes = facts.bytes};
    if (input.storage != nullptr) return static_cast<void>(table.Watch(graph, std::move(input)));
    input.loss = {.line = line};
    graph.inputs.push_back(std::move(input));
    graph.has_loss = true;
  });
}

bool BeforeGradientIsSet(const Call& call) {
  GraphTable& table = GraphTable::Get();
  void* gradient = table.empty() ? nullptr : torch.api.autograd_facts(Unwrap(call.self())).gradient;
  void* storage = gradient != nullptr ? torch.api.place(gradient).storage : nullptr;
  if (storage == nullptr) return true;
  ContainAll(Part::kSilentFaults, [&] {
    const AddressRange range = LocateStorage(storage);
    void* parameter = PlaceOf(call.self()).storage;
    const std::lock_guard lock(table.mutex);
    const PoolBlock* block = table.pools.BlockAt(range.begin);
    if (Graph* maker = block != nullptr ? table.WithId(block->graph) : nullptr)
      table.Watch(*maker, {.storage = storage, .use = block->made, .block = *block});
    for (Graph* graph : table.UsersOf(storage)) {
      GraphInput& input = graph->inputs[graph->PositionOf(storage)];
      input.kind = GraphInput::kGradient;
      input.parameter = parameter;
    }
  });
  return true;
}

}  // namespace

PyObject* AroundResize(const Call& call, Interceptor run) {
  void* storage = GraphTable::Get().empty() ? nullptr : WatchedStorageOf(call);
  if (storage == nullptr) return run(call);
  PyObject* result = nullptr;
  auto work = [&] { result = run(call); };
  torch.api.run_resize(
      storage, [](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work);
  return result;
}

void WatchGradientSetter() {
  for (PyGetSetDef* property : GradProperties()) {
    HookPointer(reinterpret_cast<void**>(&property->set), Hook::kSetter, "grad",
                [](const Call& call) { return call.Run(); })
        .before = BeforeGradientIsSet;
  }
}

PyObject* AroundClearingWorkspaces(const Call& call) {
  GraphTable& table = GraphTable::Get();
  std::set<uintptr_t> streams;
  {
    const std::lock_guard lock(table.mutex);
    table.ForEach([&](const Graph& graph) {
      for (const auto& [stream, use] : graph.blas_streams) streams.insert(stream);
    });
  }
  py::object workspaces;
  if (!streams.empty() && !DriverObjects::Get().IsAnyCaptured())
    ContainAll(Part::kSilentFaults,
               [&] { workspaces = (InsideGuard(), python.workspaces(streams)); });
  PyObject* result = call.Run();
  if (result == nullptr || !workspaces) return result;
  ContainAll(Part::kSilentFaults, [&] {
    const InsideGuard inside;
    using Freed = std::vector<std::tuple<uintptr_t, PoolId, py::object>>;
    for (const auto& [stream, pool, tensor] :
         workspaces.attr("freed")(CurrentScope().mode() == Mode::kMigrate).cast<Freed>())
      NoteFreedWorkspace(stream, pool, tensor);
    // The next workspaces are none that these graphs know.
    const std::lock_guard lock(table.mutex);
    table.ForEach([](Graph& graph) { graph.blas_streams.clear(); });
  });
  return result;
}

PyObject* BeforeEmptyingCache(const Call& call) {
  GraphTable& table = GraphTable::Get();
  if (table.empty()) return call.Run();
  ContainAll(Part::kSilentFaults, [&] {
    constexpr absl::string_view kInterfaces[] = {"/torch/cuda/memory", "/torch/accelerator/memory"};
    if (IsAskedByTorch(kInterfaces)) return;
    int64_t kept = 0;
    table.DropKept(
        [&](const GraphInput& input) { return (kept += input.bytes) > kMostKeptPastEmptyCache; });
  });
  return call.Run();
}

}  // namespace devguard
