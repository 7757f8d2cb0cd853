// The Python objects that a search has reached, and what the user would call each. Needs the GIL,
// and runs none of the program's code.
#ifndef DEVGUARD_BINDINGS_MEMORY_OBJECT_PATHS_H_
#define DEVGUARD_BINDINGS_MEMORY_OBJECT_PATHS_H_

#include <deque>
#include <string>

#include "bindings/cpython/python_error.h"
#include "guard/memory/survey.h"

namespace devguard {

// A name ends at the first list or large dict, since that is what the user can act on.
struct ObjectPath {
  static constexpr int kNone = -1;

  MemoryHolder holder;
  py::object object;
  py::object owner = py::none();  // Whose attribute it is.
  MemoryKind kind = MemoryKind::kTensors;
  bool is_closed = false;      // All that lies beneath has this name too.
  bool is_attributes = false;  // The keys of this dict are written after a dot.
  int outermost_module = kNone;
};

class ObjectPaths {
 public:
  ObjectPaths();

  // These return the object's number.
  int AddRoot(py::handle object, std::string name, std::string function, Keeper keeper);
  int Add(py::handle object, int parent);

  py::handle object(int number) const { return nodes_[number].object; }
  bool IsRoot(int number) const { return nodes_[number].parent == ObjectPath::kNone; }
  bool IsOptimizer(PyObject* object) const;
  Keeper keeper(int number) const { return nodes_[number].keeper; }

  // Names are only worked out when they are asked for. Each has a number too.
  int PathOf(int number);
  int OwnerOfParameter(int path);
  const ObjectPath& path(int number) const { return paths_[number]; }

 private:
  struct Node {
    py::object object;
    int parent;
    Keeper keeper;
    int path = ObjectPath::kNone;
  };

  int Step(int from, py::handle parent, py::handle child);
  int StepIntoDict(int from, py::handle dict, py::handle child, bool is_attributes);
  int Open(ObjectPath path);
  int Closed(int path, MemoryKind kind);

  py::object module_type_;
  py::object optimizer_type_;
  std::deque<Node> nodes_;
  std::deque<ObjectPath> paths_;
  absl::flat_hash_map<std::pair<int, MemoryKind>, int> closed_;
};

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MEMORY_OBJECT_PATHS_H_
