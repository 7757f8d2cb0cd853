#include "bindings/guard/exception_handlers.h"

#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "absl/algorithm/container.h"
#include "bindings/guard/backward_passes.h"
#include "bindings/guard/tensors.h"

namespace devguard {
namespace {

// The classes that the error may have by now. None stands for one that could not be worked out.
using Classes = std::vector<PyObject*>;

// What becomes of the error in one frame or context manager.
struct Fate {
  void Escape(PyObject* type) {
    if (!absl::c_linear_search(escapes, type)) escapes.push_back(type);
  }

  bool may_end = false;
  bool carries_on = false;
  bool user_carries_on = false;  // In code that is the user's, whoever has called it.
  bool expected = false;
  py::object comparison;
  Classes escapes;
};

// What the innermost handler around one instruction does. See handlers.py.
struct HandlerStep {
  int with_depth;
  bool may_end;
  bool carries_on;
  std::vector<std::pair<int, py::object>> raises;  // At which offset, or -1 for out of the frame.
};

std::shared_ptr<const HandlerStep> StepAt(const Frame& frame, int offset, PyObject* type) {
  using Key = std::tuple<PyObject*, int, int, PyObject*>;
  static auto* const known = new absl::flat_hash_map<Key, std::shared_ptr<const HandlerStep>>;
  const Key key(frame.code(), frame.offset(), offset, type);
  if (const auto found = known->find(key); found != known->end()) return found->second;

  const InsideGuard inside;
  const py::object answer = python.handler_step(ToPython(frame), offset, py::handle(type));
  auto step = std::make_shared<const HandlerStep>(
      HandlerStep{answer.attr("with_depth").cast<int>(), answer.attr("may_end").cast<bool>(),
                  answer.attr("carries_on").cast<bool>(),
                  answer.attr("raises").cast<decltype(HandlerStep::raises)>()});
  if (answer.attr("constant").cast<bool>() && known->try_emplace(key, step).second) {
    Py_INCREF(frame.code());  // The key's addresses must not be reused.
    Py_INCREF(type);
  }
  return step;
}

// As in handlers.py.
enum class Manager : uint8_t {
  kPassesOn,
  kUnreadable,
  kUsersUnreadable,
  kGenerator,
  kExitStack,
  kSuppress,
  kAssertion,
};

// `exit` is a context manager, or a function that stands for one.
Manager KindOfManager(py::handle exit) {
  static auto* const known = new absl::flat_hash_map<PyObject*, Manager>;
  PyObject* key = PyFunction_Check(exit.ptr()) ? PyFunction_GET_CODE(exit.ptr())
                                               : py::type::handle_of(exit).ptr();
  if (const auto found = known->find(key); found != known->end()) return found->second;
  const InsideGuard inside;
  const auto [number, file] = python.manager_kind(exit);
  auto kind = static_cast<Manager>(number);
  if (kind == Manager::kUnreadable && KindOfFile(file) == CodeKind::kUser)
    kind = Manager::kUsersUnreadable;
  if (known->try_emplace(key, kind).second) Py_INCREF(key);
  return kind;
}

// Follows one error through handlers. It keeps alive the classes that it hands out.
class Flight {
 public:
  Flight(PyObject* type, const Error* error) : type_(type), error_(error) {}

  void ThroughFrame(const Frame& frame, PyObject* type, Fate& fate) {
    if (!frame.has_handlers()) return fate.Escape(type);
    absl::InlinedVector<std::pair<int, PyObject*>, 8> raises = {{frame.offset(), type}};
    const auto raise = [&](int offset, PyObject* raised) {
      if (offset < 0) return fate.Escape(raised);
      if (!absl::c_linear_search(raises, std::pair(offset, raised)))
        raises.emplace_back(offset, raised);
    };
    for (size_t i = 0; i < raises.size(); ++i) {
      const auto [offset, raised] = raises[i];
      const HandlerStep& step = *steps_.emplace_back(StepAt(frame, offset, raised));
      fate.may_end |= step.may_end;
      fate.carries_on |= step.carries_on;
      fate.user_carries_on |= step.carries_on && frame.kind() == CodeKind::kUser;
      if (step.with_depth < 0) {
        for (const auto& [next, next_type] : step.raises) raise(next, next_type.ptr());
        continue;
      }
      const Classes passed = ThroughManager(frame.ContextManager(step.with_depth), raised, fate);
      for (PyObject* next_type : passed) raise(step.raises.front().first, next_type);
    }
  }

  PyObject* type() const { return type_; }

 private:
  // Returns the classes that come out, and adds the rest to `fate`.
  Classes ThroughManager(py::handle exit, PyObject* type, Fate& fate) {
    const Manager kind = exit ? KindOfManager(exit) : Manager::kPassesOn;
    switch (kind) {
      case Manager::kPassesOn:
        break;
      case Manager::kUsersUnreadable:
        fate.user_carries_on = true;
        [[fallthrough]];
      case Manager::kUnreadable:
        fate.may_end = fate.carries_on = true;
        break;
      case Manager::kGenerator:
        return ThroughGenerator(exit.attr("gen"), type, fate);
      case Manager::kExitStack:
        return ThroughExitStack(exit, type, fate);
      case Manager::kSuppress:
      case Manager::kAssertion:
        if (ThroughCatcher(exit, kind == Manager::kAssertion, type, fate)) return {};
    }
    return {type};
  }

  // The error is thrown into the generator, at its yield.
  Classes ThroughGenerator(py::handle generator, PyObject* type, Fate& fate) {
    const py::object frame = py::getattr(
        generator, PyAsyncGen_CheckExact(generator.ptr()) ? "ag_frame" : "gi_frame", py::none());
    if (!PyFrame_Check(frame.ptr())) return {type};
    Classes outer = std::exchange(fate.escapes, {});
    ThroughFrame(Frame::Of(frame.ptr()), type, fate);
    return std::exchange(fate.escapes, std::move(outer));
  }

  Classes ThroughExitStack(py::handle stack, PyObject* type, Fate& fate) {
    Classes classes = {type};
    const py::list callbacks(stack.attr("_exit_callbacks"));
    for (size_t i = callbacks.size(); i-- > 0;) {
      const py::object callback = py::tuple(callbacks[i])[1];
      PyObject* exit =
          PyMethod_Check(callback.ptr()) ? PyMethod_GET_SELF(callback.ptr()) : callback.ptr();
      Fate passed;
      for (PyObject* raised : classes) {
        for (PyObject* next : ThroughManager(exit, raised, fate)) passed.Escape(next);
      }
      classes = passed.escapes;
    }
    return classes;
  }

  // Returns whether it ends the error.
  bool ThroughCatcher(py::handle catcher, bool is_assertion, PyObject* type, Fate& fate) const {
    const InsideGuard inside;
    const py::handle error = error_ != nullptr && type == type_ ? error_->value() : Py_None;
    const auto [catches, text_fits, pattern] = python.catcher(catcher, py::handle(type), error);
    if (!catches) return false;
    fate.may_end = true;
    fate.carries_on |= text_fits;
    fate.user_carries_on |= is_assertion && text_fits;
    fate.expected |= is_assertion;
    if (!pattern.is_none()) fate.comparison = pattern;
    return true;
  }

  PyObject* type_;
  const Error* error_;
  absl::InlinedVector<std::shared_ptr<const HandlerStep>, 16> steps_;
};

// A generator or comprehension belongs to the function around it.
size_t FramesOfSite(const Stack& stack) {
  size_t count = stack.to_site;
  for (size_t i = count; i < stack.frames.size() && stack.frames[count - 1].is_iterated(); ++i) {
    if (stack.frames[i].kind() == CodeKind::kUser) count = i + 1;
  }
  return count;
}

// doctest catches everything. An example that shows a traceback asks for the error.
bool DoctestExpects(const Frame& frame) {
  const auto* code = reinterpret_cast<PyCodeObject*>(frame.code());
  if (PyUnicode_CompareWithASCIIString(code->co_qualname, "DocTestRunner.__run") != 0) return false;
  const InsideGuard inside;
  return python.doctest_expects(ToPython(frame));
}

// The outermost of a chain of coroutines is a task's.
bool IsTask(const Stack& stack, size_t position) {
  const auto has_flags = [&](size_t i, int flags) {
    return i < stack.frames.size() &&
           (reinterpret_cast<PyCodeObject*>(stack.frames[i].code())->co_flags & flags) != 0;
  };
  return has_flags(position, CO_COROUTINE) &&
         !has_flags(position + 1, CO_COROUTINE | CO_ITERABLE_COROUTINE | CO_ASYNC_GENERATOR);
}

bool UserCarriesOn(const Frame& frame, const Fate& fate) {
  return fate.user_carries_on || (fate.carries_on && frame.kind() == CodeKind::kUser);
}

// A library or a task that has caught the error may raise it again: in the user's frames from
// `first` on, or in code that waits for this job.
void FollowKept(const Stack& stack, size_t first, bool by_task, const PyThreadState* thread,
                Flight& flight, Handling& handling) {
  for (size_t i = first; i < stack.frames.size() && !handling.further_out; ++i) {
    if (stack.frames[i].kind() != CodeKind::kUser) continue;
    Fate fate;
    flight.ThroughFrame(stack.frames[i], flight.type(), fate);
    handling.further_out = UserCarriesOn(stack.frames[i], fate);
  }
  if (handling.further_out) return;
  const InsideGuard inside;
  handling.ends_job = by_task || python.is_worker(thread->thread_id);
  handling.further_out = handling.ends_job && python.awaiter_may_handle(flight.type());
}

// Returns whether the error may leave the outermost of the frames.
bool Follow(const Stack& stack, const PyThreadState* thread, size_t near, Flight& flight,
            Classes& classes, Handling& handling) {
  bool is_kept = false;
  for (size_t i = 0; i < stack.frames.size() && !classes.empty(); ++i) {
    const Frame& frame = stack.frames[i];
    Fate fate;
    for (PyObject* type : classes) flight.ThroughFrame(frame, type, fate);
    if (fate.may_end && DoctestExpects(frame)) fate = {true, true, true, true, py::bool_(true)};
    handling.may_end |= fate.may_end;
    handling.expected |= fate.expected;
    if (fate.comparison) handling.comparison = fate.comparison;
    if (i < near) handling.at_site |= fate.may_end;
    if (i >= near) handling.further_out |= UserCarriesOn(frame, fate);
    classes = fate.escapes;
    if (is_kept || handling.at_site || handling.further_out) continue;
    const bool by_task = !classes.empty() && IsTask(stack, i);
    is_kept = by_task || (fate.may_end && frame.kind() != CodeKind::kUser);
    if (is_kept) FollowKept(stack, i + 1, by_task, thread, flight, handling);
  }
  return !classes.empty();
}

}  // namespace

Handling FindHandling(const Stack& stack, PyObject* error_type, const Error* error) {
  Handling handling;
  const bool read = TryExplaining([&] {
    Flight flight(error_type, error);
    Classes classes = {error_type};
    if (!Follow(stack, PyThreadState_Get(), FramesOfSite(stack), flight, classes, handling)) return;
    // Autograd passes an error from its own threads on to the caller of backward().
    const PassReader reader;
    if (reader.pass() != nullptr && reader.pass()->thread != PyThreadState_Get() &&
        torch.api.in_backward())
      Follow(Stack::Capture(reader.pass()->caller),
             static_cast<const PyThreadState*>(reader.pass()->thread), 0, flight, classes,
             handling);
  });
  handling.may_end |= !read;
  handling.further_out |= !read;
  return handling;
}

bool Handling::AllowsNote(const Error& error, const std::string& note) const {
  bool allows = !comparison;
  if (comparison) {
    TryExplaining([&] {
      const InsideGuard inside;
      allows = python.allows_note(comparison, error.value(), Text(note));
    });
  }
  return allows;
}

}  // namespace devguard
