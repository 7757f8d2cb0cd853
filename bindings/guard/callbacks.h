// Every call from C++ into the Python half of devguard. _devguard/startup/callbacks.py has a
// function for each row, and says what it does. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_CALLBACKS_H_
#define DEVGUARD_BINDINGS_GUARD_CALLBACKS_H_

#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "bindings/cpython/frames.h"
#include "bindings/cpython/python_error.h"

namespace devguard {

// Many of them take frames, innermost first, and the position of the user's own among them.
#define DEVGUARD_CALLBACKS(ROW)                                                                  \
  ROW(make_frame, py::object(py::handle code, int offset, py::handle globals, py::handle locals, \
                             bool is_user))                                                      \
  ROW(print_line, void(py::handle text))                                                         \
  ROW(device_error, py::object())                                                                \
  ROW(warn, void(py::handle text, std::string file, int line))                                   \
  ROW(is_interruption, bool(py::handle error, py::handle traceback))                             \
  /* The program's exception handlers. */                                                        \
  ROW(handler_step, py::object(py::handle frame, int offset, py::handle error_type))             \
  ROW(manager_kind, std::pair<int, py::bytes>(py::handle manager))                               \
  ROW(catcher, std::tuple<bool, bool, py::object>(py::handle manager, py::handle error_type,     \
                                                  py::handle error))                             \
  ROW(is_worker, bool(uint64_t))                                                                 \
  ROW(awaiter_may_handle, bool(py::handle error_type))                                           \
  ROW(doctest_expects, bool(py::handle frame))                                                   \
  ROW(allows_note, bool(py::handle comparison, py::handle error, py::handle note))               \
  /* Evidence for hints. */                                                                      \
  ROW(stray_evidence,                                                                            \
      py::object(py::handle frames, size_t site, py::handle stray, py::handle position,          \
                 py::handle anchor, std::string device, py::handle placed, py::handle discarded, \
                 py::handle made, bool written))                                                 \
  ROW(indexed_target, py::object(py::handle frame))                                              \
  ROW(gpu_arguments, py::object(py::handle frame, py::handle positions))                         \
  ROW(call_evidence,                                                                             \
      py::object(py::handle frames, size_t site, std::string function, std::string literal))     \
  ROW(host_read_evidence, py::object(py::handle frames, size_t site, py::handle tensor))         \
  ROW(copy_evidence, py::object(py::handle expression))                                          \
  ROW(array_use_before_wait,                                                                     \
      int(py::handle frames, uintptr_t begin, uintptr_t end, bool is_result))                    \
  ROW(only_accumulates, bool(py::handle expression))                                             \
  ROW(adapter_hint, py::object(py::handle frames, size_t site, py::handle explain))              \
  ROW(excerpt_before, py::object(py::handle frames, size_t site))                                \
  ROW(statement_text, py::object(py::handle expression))                                         \
  ROW(find_cure, std::optional<std::pair<std::string, std::map<std::string, std::string>>>(      \
                     std::string name, py::handle facts))                                        \
  ROW(editable_lines, std::vector<py::bytes>(py::handle file, int line, int last_line))          \
  ROW(explain_uncaught, void(py::handle error))                                                  \
  /* Modules, optimizers and checkpoints. */                                                     \
  ROW(survey_state, py::object(py::handle frames, std::vector<py::handle> strays))               \
  ROW(optimizer_state_copies, py::object(py::handle frames, py::handle lists))                   \
  ROW(is_derived, bool(py::handle tensor))                                                       \
  ROW(named_tensors, std::vector<py::object>(py::handle frame))                                  \
  ROW(may_recompute, bool())                                                                     \
  ROW(save_gpu_random_state, void())                                                             \
  /* What torch only offers in Python. */                                                        \
  ROW(watch_torch, void(py::handle torch))                                                       \
  ROW(resolved_operators, std::vector<std::pair<std::string, py::object>>())                     \
  ROW(is_one_of_several_ranks, bool())                                                           \
  ROW(allocator_usage, std::tuple<int64_t, int64_t, int64_t>(int gpu))                           \
  ROW(gpu_capacity, std::tuple<int64_t, int64_t, int64_t>(int gpu))                              \
  ROW(other_processes, std::optional<int64_t>(int gpu))                                          \
  ROW(watch_peak, py::object())                                                                  \
  ROW(memory_roots, py::object(py::handle frames, int distance))                                 \
  ROW(mask_keys, std::vector<std::string>(std::vector<std::string> paths))                       \
  ROW(visible_gpus, std::vector<std::string>())                                                  \
  ROW(explain_refused_leaves, void())                                                            \
  ROW(moves_in_graph, std::vector<std::pair<py::object, py::object>>(py::handle roots))

template <typename Signature>
struct Callback;

template <typename Result, typename... Arguments>
struct Callback<Result(Arguments...)> {
  Result operator()(const Arguments&... arguments) const {
    if (!function) throw std::logic_error("devguard has not been started");
    py::object result = function(arguments...);
    if constexpr (!std::is_void_v<Result>) return py::cast<Result>(result);
  }

  py::handle function;
};

struct Callbacks {
#define DEVGUARD_MEMBER(name, ...) Callback<__VA_ARGS__> name;
  DEVGUARD_CALLBACKS(DEVGUARD_MEMBER)
#undef DEVGUARD_MEMBER
};
inline Callbacks python;

// Throws if the module lacks one of them.
void SetCallbacks(py::handle module);

// Frames as the callbacks take them.
py::object ToPython(const Frame& frame);
py::list ToPython(const Stack& stack);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_CALLBACKS_H_
