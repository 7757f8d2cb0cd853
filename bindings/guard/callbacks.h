// Every call from C++ into the Python half of devguard. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_CALLBACKS_H_
#define DEVGUARD_BINDINGS_GUARD_CALLBACKS_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "bindings/cpython/frames.h"
#include "bindings/cpython/python_error.h"

namespace devguard {

// Takes _devguard/startup/callbacks.py.
void SetCallbacks(py::handle module);

// A plain name is one in that module. "package.module.function" is imported from _devguard when it
// is needed, because a correct program needs few of them.
py::object FindCallback(const char* name);

template <typename Signature>
struct Callback;

template <typename Result, typename... Arguments>
struct Callback<Result(Arguments...)> {
  Result operator()(const Arguments&... arguments) const {
    py::object result = FindCallback(name)(arguments...);
    if constexpr (!std::is_void_v<Result>) return py::cast<Result>(result);
  }

  const char* name;
};

// Many of them take frames, innermost first, and the position of the user's own among them.
struct Callbacks {
  Callback<py::object(py::handle code, int offset, py::handle globals, py::handle locals,
                      bool is_user)>
      make_frame{"source.frames.Frame"};
  Callback<void(py::handle text)> print_line{"print_line"};
  Callback<py::object()> device_error{"device_error"};
  Callback<void(py::handle text, std::string file, int line)> warn{"warn"};
  Callback<bool(py::handle error, py::handle traceback)> is_interruption{"is_interruption"};

  // The program's exception handlers.
  Callback<py::object(py::handle frame, int offset, py::handle error_type)> handler_step{
      "objects.handlers.step"};
  Callback<std::pair<int, py::bytes>(py::handle manager)> manager_kind{
      "objects.handlers.manager_kind"};
  Callback<std::tuple<bool, bool, py::object>(py::handle manager, py::handle error_type,
                                              py::handle error)>
      catcher{"objects.handlers.catcher"};
  Callback<bool(uint64_t)> is_worker{"objects.awaiters.is_worker"};
  Callback<bool(py::handle error_type)> awaiter_may_handle{"objects.awaiters.may_handle"};
  Callback<bool(py::handle frame)> doctest_expects{"objects.handlers.doctest_expects"};
  Callback<bool(py::handle comparison, py::handle error, py::handle note)> allows_note{
      "objects.handlers.allows_note"};

  // The user's source.
  Callback<py::object(py::handle frame)> indexed_target{"cures.array_write.indexed_target"};
  Callback<int(py::handle frames, uintptr_t begin, uintptr_t end, bool is_result)>
      array_use_before_wait{"objects.array_aliases.use_before_wait"};
  Callback<bool(py::handle expression)> only_accumulates{"cures.memory_growth.only_accumulates"};
  Callback<py::object(py::handle expression)> statement_text{"statement_text"};
  Callback<std::optional<std::pair<std::string, std::map<std::string, std::string>>>(
      std::string name, py::handle facts)>
      find_cure{"find_cure"};
  Callback<void(py::handle error)> explain_uncaught{"explain_uncaught"};

  // Modules, optimizers and checkpoints.
  Callback<py::object(py::handle frames, std::vector<py::handle> strays)> survey_state{
      "objects.module_state.Survey"};
  Callback<py::object(py::handle frames, py::handle lists)> optimizer_state_copies{
      "objects.optimizers.StateCopies"};
  Callback<bool(py::handle tensor)> is_derived{"objects.derived.is_derived"};
  Callback<std::vector<py::object>(py::handle frame)> named_tensors{"named_tensors"};
  Callback<bool()> may_recompute{"torch_hooks.recomputation.is_pending"};
  Callback<void()> save_gpu_random_state{"torch_hooks.recomputation.save_gpu_random_state"};

  // CUDA graphs.
  Callback<py::object(int graph, py::handle frames)> graph_variables{
      "objects.graph_variables.Variables"};
  Callback<py::object(int graph)> graph_results{"objects.graph_results.Results"};
  Callback<py::object(py::handle frames)> collected_result{"objects.graph_results.collected"};
  Callback<bool(py::handle span)> is_made_anew{"objects.graph_variables.is_made_anew"};
  Callback<bool(py::handle span, py::handle name)> reads_attribute{
      "objects.graph_variables.reads_attribute"};
  Callback<py::object()> host_draws{"objects.host_draws.HostDraws"};
  Callback<py::object(std::set<uintptr_t> streams)> workspaces{"torch_hooks.workspaces.Workspaces"};

  // What torch only offers in Python.
  Callback<void(py::handle torch)> watch_torch{"watch_torch"};
  Callback<std::vector<std::pair<std::string, py::object>>()> resolved_operators{
      "torch_hooks.torch_ops.resolved_functions"};
  Callback<bool()> is_one_of_several_ranks{"torch_hooks.loading.is_one_of_several_ranks"};
  Callback<std::tuple<int64_t, int64_t, int64_t>(int gpu)> allocator_usage{
      "torch_hooks.allocator.usage"};
  Callback<std::tuple<int64_t, int64_t, int64_t>(int gpu)> gpu_capacity{
      "torch_hooks.allocator.capacity"};
  Callback<std::optional<int64_t>(int gpu)> other_processes{
      "torch_hooks.allocator.other_processes"};
  Callback<py::object()> watch_peak{"torch_hooks.peaks.PeakWatch"};
  Callback<py::object(py::handle frames, int distance)> memory_roots{"objects.memory_roots.roots"};
  Callback<std::vector<std::string>(std::vector<std::string> paths)> mask_keys{
      "objects.keys.masked"};
  Callback<py::object(std::string function, py::handle self, py::handle arguments,
                      py::handle keywords)>
      call_on_cpu{"adapters.no_gpu.call_on_cpu"};
  Callback<void()> follow_meant_devices{"torch_hooks.meant_devices.follow"};
  Callback<py::object(py::handle tensor)> tensor_inside{"torch_hooks.meant_devices.tensor_inside"};
  Callback<void(py::handle script)> check_script{"torch_hooks.meant_devices.check_script"};
  Callback<bool(py::handle frames, size_t site)> is_gpu_probe{"source.probes.is_gpu_probe"};
  Callback<std::vector<std::string>()> visible_gpus{"torch_hooks.gpus.visible_uuids"};
  Callback<void()> explain_refused_leaves{"torch_hooks.moved_leaf.watch_optimizers"};
  Callback<std::vector<std::pair<py::object, py::object>>(py::handle roots)> moves_in_graph{
      "torch_hooks.moved_leaf.moves_in_graph"};
};
inline constexpr Callbacks python;

// Frames as the callbacks take them.
py::object ToPython(const Frame& frame);
py::list ToPython(const Stack& stack);
py::list UsersFrames();  // Those of this thread that run the user's own code.

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_CALLBACKS_H_
