#include "bindings/handlers.h"

#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "bindings/python_layer.h"

namespace devguard {
namespace {

// What surrounds one instruction.
struct Guards {
  bool caught = false;
  std::vector<int> with_depths;
};

// The only context managers that count as handlers, and where each keeps what it catches.
struct Catcher {
  absl::string_view type;
  const char* attribute;
  bool is_assertion;
};
constexpr Catcher kCatchers[] = {{"RaisesExc", "expected_exceptions", true},
                                 {"RaisesContext", "expected_exception", true},
                                 {"_AssertRaisesContext", "expected", true},
                                 {"suppress", "_exceptions", false}};

Guards GuardsOf(const Frame& frame, PyObject* error_type) {
  static auto* const known = new absl::flat_hash_map<std::tuple<PyObject*, int, PyObject*>, Guards>;
  if (!frame.has_handlers()) return {};
  const std::tuple key(frame.code(), frame.offset(), error_type);
  if (const auto found = known->find(key); found != known->end()) return found->second;

  const Inside inside;
  const auto [caught, with_depths, constant] =
      PythonFunction("handlers", "guards")(ToPython(frame), py::handle(error_type))
          .cast<std::tuple<bool, std::vector<int>, bool>>();
  if (constant && known->try_emplace(key, Guards{caught, with_depths}).second) {
    Py_INCREF(frame.code());  // The key's addresses must not be reused.
    Py_INCREF(error_type);
  }
  return {caught, with_depths};
}

const Catcher* FindCatcher(const Frame& frame, const Guards& guards, PyObject* error_type) {
  for (const int depth : guards.with_depths) {
    PyObject* manager = frame.ContextManager(depth);
    for (PyTypeObject* type = manager == nullptr ? nullptr : Py_TYPE(manager); type != nullptr;
         type = type->tp_base) {
      for (const Catcher& catcher : kCatchers) {
        if (catcher.type != type->tp_name) continue;
        const py::object caught = py::getattr(manager, catcher.attribute, py::none());
        // pytest.raises(match=...) names no type.
        const bool any =
            catcher.is_assertion && py::isinstance<py::tuple>(caught) && py::len(caught) == 0;
        if (any || PyErr_GivenExceptionMatches(error_type, caught.ptr()) != 0) return &catcher;
      }
    }
  }
  return nullptr;
}

}  // namespace

bool IsHandled(const Stack& stack, PyObject* error_type) {
  for (const Frame& frame : absl::MakeSpan(stack.frames).first(stack.to_site)) {
    const Guards guards = GuardsOf(frame, error_type);
    if (guards.caught || FindCatcher(frame, guards, error_type) != nullptr) return true;
  }
  return false;
}

bool IsExpected(const Stack& stack, PyObject* error_type) {
  for (const Frame& frame : absl::MakeSpan(stack.frames).subspan(stack.to_site)) {
    const Guards guards = GuardsOf(frame, error_type);
    if (const Catcher* catcher = FindCatcher(frame, guards, error_type))
      return catcher->is_assertion;
  }
  return false;
}

}  // namespace devguard
