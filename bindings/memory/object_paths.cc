#include "bindings/memory/object_paths.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "bindings/guard/torch_internals.h"

namespace devguard {
namespace {

constexpr Py_ssize_t kMaxNamedKeys = 16;
constexpr Py_ssize_t kMaxAttributes = 256;
constexpr size_t kMaxNameLength = 80;

bool IsInstance(PyObject* object, py::handle type) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

struct DictKey {
  std::string text;  // Empty unless the key is a line of text that needs no escapes.
  // Python interns the names in source code. Others were made at run time.
  bool is_identifier = false;
};

DictKey KeyOf(py::handle dict, py::handle value) {
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &item) != 0;) {
    if (item != value.ptr() || !PyUnicode_CheckExact(key) || !PyUnicode_IS_ASCII(key)) continue;
    const std::string text = PyUnicode_AsUTF8(key);
    if (!std::ranges::all_of(text, absl::ascii_isprint) ||
        text.find_first_of("'\\") != std::string::npos)
      return {};
    return {text, PyUnicode_CHECK_INTERNED(key) != 0 && PyUnicode_IsIdentifier(key) != 0};
  }
  return {};
}

Keeper KeeperOf(PyObject* object, Keeper outer) {
  // Clearing a cache does not free what its function holds.
  if (outer == Keeper::kCache && PyFunction_Check(object)) return Keeper::kVariable;
  if (outer != Keeper::kVariable) return outer;
  if (PyExceptionInstance_Check(object) || PyTraceBack_Check(object)) return Keeper::kStoredError;
  const bool is_cache =
      absl::string_view(Py_TYPE(object)->tp_name) == "functools._lru_cache_wrapper";
  return is_cache ? Keeper::kCache : outer;
}

}  // namespace

ObjectPaths::ObjectPaths()
    : module_type_(TorchModule().attr("nn").attr("Module")),
      optimizer_type_(TorchModule().attr("optim").attr("Optimizer")) {}

int ObjectPaths::AddRoot(py::handle object, std::string name, std::string function, Keeper keeper) {
  const auto number = static_cast<int>(nodes_.size());
  nodes_.push_back({py::reinterpret_borrow<py::object>(object), ObjectPath::kNone,
                    KeeperOf(object.ptr(), keeper)});
  nodes_[number].path = Open({{std::move(name), std::move(function)}, nodes_[number].object});
  return number;
}

int ObjectPaths::Add(py::handle object, int parent) {
  nodes_.push_back({py::reinterpret_borrow<py::object>(object), parent,
                    KeeperOf(object.ptr(), nodes_[parent].keeper)});
  return static_cast<int>(nodes_.size() - 1);
}

bool ObjectPaths::IsOptimizer(PyObject* object) const {
  return IsInstance(object, optimizer_type_);
}

int ObjectPaths::PathOf(int number) {
  std::vector<int> unnamed;
  for (int at = number; nodes_[at].path == ObjectPath::kNone; at = nodes_[at].parent)
    unnamed.push_back(at);
  for (auto at = unnamed.rbegin(); at != unnamed.rend(); ++at) {
    const Node& parent = nodes_[nodes_[*at].parent];
    nodes_[*at].path = Step(parent.path, parent.object, nodes_[*at].object);
  }
  return nodes_[number].path;
}

int ObjectPaths::OwnerOfParameter(int path) {
  const int module = paths_[path].outermost_module;
  return module != ObjectPath::kNone ? Closed(module, MemoryKind::kParameters) : path;
}

int ObjectPaths::Open(ObjectPath path) {
  const auto number = static_cast<int>(paths_.size());
  if (path.outermost_module == ObjectPath::kNone && IsInstance(path.object.ptr(), module_type_))
    path.outermost_module = number;
  paths_.push_back(std::move(path));
  return number;
}

int ObjectPaths::Closed(int path, MemoryKind kind) {
  const auto [entry, added] = closed_.try_emplace({path, kind}, static_cast<int>(paths_.size()));
  if (added) {
    ObjectPath closed = paths_[path];
    closed.is_closed = true;
    closed.kind = kind;
    paths_.push_back(std::move(closed));
  }
  return entry->second;
}

int ObjectPaths::Step(int from, py::handle parent, py::handle child) {
  if (paths_[from].is_closed) return from;
  if (IsOptimizer(parent.ptr())) return Closed(from, MemoryKind::kOptimizerState);
  if (PyDict_Check(parent.ptr()))
    return StepIntoDict(from, parent, child, paths_[from].is_attributes);
  // The collector is shown either an object's dict or the values in it.
  const auto dict =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(parent.ptr(), nullptr));
  PyErr_Clear();
  if (!dict || !PyDict_Check(dict.ptr())) return Closed(from, MemoryKind::kTensors);
  if (!child.is(dict)) return StepIntoDict(from, dict, child, true);
  ObjectPath attributes = paths_[from];
  attributes.is_attributes = true;
  return Open(std::move(attributes));
}

int ObjectPaths::StepIntoDict(int from, py::handle dict, py::handle child, bool is_attributes) {
  const ObjectPath& outer = paths_[from];
  const bool is_small =
      PyDict_GET_SIZE(dict.ptr()) <= (is_attributes ? kMaxAttributes : kMaxNamedKeys);
  const auto [key, is_identifier] = is_small ? KeyOf(dict, child) : DictKey{};
  if (key.empty() || outer.holder.path.size() + key.size() > kMaxNameLength)
    return Closed(from, MemoryKind::kTensors);
  ObjectPath inner = outer;
  if (is_attributes && IsInstance(outer.object.ptr(), module_type_)) {
    if (IsTableOfState(key)) return Closed(outer.outermost_module, MemoryKind::kParameters);
    inner.is_attributes = true;
    if (IsTableOfModules(key)) return Open(std::move(inner));
  }
  inner.is_attributes = false;
  inner.object = py::reinterpret_borrow<py::object>(child);
  if (is_attributes) inner.owner = outer.object;
  if (is_attributes && is_identifier) {
    absl::StrAppend(&inner.holder.path, ".", key);
  } else {
    const bool is_position = is_attributes && std::ranges::all_of(key, absl::ascii_isdigit);
    const char* quote = is_position ? "" : "'";
    absl::StrAppend(&inner.holder.path, "[", quote, key, quote, "]");
  }
  return Open(std::move(inner));
}

}  // namespace devguard
