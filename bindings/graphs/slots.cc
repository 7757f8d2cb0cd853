#include "bindings/graphs/slots.h"

#include <cmath>

#include "bindings/cpython/frames.h"
#include "bindings/guard/tensors.h"

namespace devguard {
namespace {

struct OwnerNames {
  static const OwnerNames& Get() {
    static const auto* const names = new OwnerNames;
    return *names;
  }

  py::object module = TorchModule().attr("nn").attr("Module");
  py::object optimizer = TorchModule().attr("optim").attr("Optimizer");
  py::str parameters = "_parameters", buffers = "_buffers", children = "_modules";
  py::str groups = "param_groups", defaults = "defaults";
};

bool IsA(PyObject* object, py::handle type) {
  return PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

py::object FieldsOf(py::handle owner) {
  return Checked(PyObject_GenericGetDict(owner.ptr(), nullptr));
}

// Borrowed. Null unless the container is a dict or a list that has the key.
py::handle ItemOf(py::handle container, py::handle key) {
  if (!container) return {};
  if (PyDict_Check(container.ptr())) return PyDict_GetItem(container.ptr(), key.ptr());
  const Py_ssize_t index = PyLong_Check(key.ptr()) ? PyLong_AsSsize_t(key.ptr()) : -1;
  const bool has =
      PyList_Check(container.ptr()) && index >= 0 && index < PyList_GET_SIZE(container.ptr());
  return has ? PyList_GET_ITEM(container.ptr(), index) : nullptr;
}

void ForEachEntry(py::handle table,
                  absl::FunctionRef<void(py::object key, PyObject* value)> visit) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0;
       table && PyDict_Check(table.ptr()) && PyDict_Next(table.ptr(), &at, &key, &value) != 0;) {
    if (PyUnicode_CheckExact(key)) visit(py::reinterpret_borrow<py::object>(key), value);
  }
}

py::object WeakReferenceTo(py::handle object) {
  return Checked(PyWeakref_NewRef(object.ptr(), nullptr));
}

std::optional<double> NumberIn(PyObject* value) {
  if (PyFloat_Check(value)) return PyFloat_AS_DOUBLE(value);
  int overflow = 0;
  return PyLong_Check(value) ? std::optional<double>(PyLong_AsLongLongAndOverflow(value, &overflow))
                             : std::nullopt;
}

bool IsSameSetting(PyObject* before, PyObject* now) {
  if (before == now) return true;
  if (!PyTuple_Check(before)) {
    // A scheduler may come to the same rate by another sum.
    constexpr double kRounding = 1e-9;
    const double old = NumberIn(before).value_or(0);
    return std::abs(NumberIn(now).value_or(NAN) - old) <= kRounding * std::abs(old);
  }
  // A checkpoint may have made a list of it.
  if ((!PyTuple_Check(now) && !PyList_Check(now)) ||
      PySequence_Fast_GET_SIZE(now) != PyTuple_GET_SIZE(before))
    return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(before); ++i) {
    if (!IsSameSetting(PyTuple_GET_ITEM(before, i), PySequence_Fast_GET_ITEM(now, i))) return false;
  }
  return true;
}

// Flags such as `foreach` choose how a step is made, and not its result.
bool IsSetting(PyObject* value) {
  if (!PyTuple_Check(value)) return !PyBool_Check(value) && NumberIn(value);
  return std::ranges::all_of(py::reinterpret_borrow<py::tuple>(value),
                             [](py::handle item) { return NumberIn(item.ptr()).has_value(); });
}

class SlotSurvey {
 public:
  explicit SlotSurvey(Graph& graph) : graph_(graph) {}

  // Returns whether the graph uses any tensor in or below it.
  bool AddModule(py::handle module) {
    if (const auto [known, added] = has_inputs_.try_emplace(module.ptr(), false); !added)
      return known->second;
    const OwnerNames& names = OwnerNames::Get();
    const py::object fields = FieldsOf(module);
    const py::object owner = WeakReferenceTo(module);
    bool has_input = false;
    for (const py::object& table :
         {py::object(names.parameters), py::object(names.buffers), py::object()}) {
      ForEachEntry(
          table ? ItemOf(fields, table) : py::handle(fields), [&](py::object key, PyObject* value) {
            has_input |= AddTensor(
                {table ? GraphSlot::kState : GraphSlot::kAttribute, owner, table, std::move(key)},
                value);
          });
    }
    ForEachEntry(ItemOf(fields, names.children), [&](py::object key, PyObject* child) {
      if (!IsA(child, names.module) || !AddModule(child)) return;
      has_input = true;
      graph_.slots.push_back({GraphSlot::kChild, owner, names.children, std::move(key), -1, 0,
                              WeakReferenceTo(child)});
    });
    return has_inputs_[module.ptr()] = has_input;
  }

  void AddOptimizer(py::handle optimizer) {
    const OwnerNames& names = OwnerNames::Get();
    const py::object fields = FieldsOf(optimizer);
    const py::object owner = WeakReferenceTo(optimizer);
    for (int i = 0; const py::handle group = ItemOf(ItemOf(fields, names.groups), py::int_(i));
         ++i) {
      ForEachEntry(group, [&](py::object key, PyObject* value) {
        // The other entries are the program's or a scheduler's own.
        if (!ItemOf(ItemOf(fields, names.defaults), key)) return;
        GraphSlot slot{GraphSlot::kSetting, owner, py::int_(i), std::move(key)};
        if (!IsSetting(value)) return static_cast<void>(AddTensor(std::move(slot), value));
        slot.before = py::reinterpret_borrow<py::object>(value);
        graph_.settings.push_back(std::move(slot));
      });
    }
  }

 private:
  bool AddTensor(GraphSlot slot, PyObject* value) {
    slot.input = IsTensor(value) ? graph_.PositionOf(PlaceOf(value).storage) : -1;
    if (slot.input < 0) return false;
    slot.elements = torch.api.describe(Unwrap(value)).elements();
    graph_.slots.push_back(std::move(slot));
    return true;
  }

  Graph& graph_;
  absl::flat_hash_map<PyObject*, bool> has_inputs_;
};

}  // namespace

void SlotOwners::NoteRunning() {
  const OwnerNames& names = OwnerNames::Get();
  const PyObject* latest = nullptr;  // One call of a module has several frames.
  for (Frame frame = Frame::Innermost(); frame.address() != nullptr; frame = frame.caller()) {
    PyObject* first = frame.Variable(0);
    if (first == nullptr || first == latest) continue;
    // Its callers were noted with it.
    if (modules_.contains(first) || optimizers_.contains(first)) return;
    const auto* code = reinterpret_cast<PyCodeObject*>(frame.code());
    if (IsA(first, names.module)) {
      latest = (modules_[first] = py::reinterpret_borrow<py::object>(first)).ptr();
    } else if (IsA(first, names.optimizer) &&
               PyUnicode_CompareWithASCIIString(code->co_name, "step") == 0) {
      latest = (optimizers_[first] = py::reinterpret_borrow<py::object>(first)).ptr();
    }
  }
}

void SlotOwners::AddSlotsTo(Graph& graph) const {
  SlotSurvey survey(graph);
  for (const auto& [address, module] : modules_) survey.AddModule(module);
  for (const auto& [address, optimizer] : optimizers_) survey.AddOptimizer(optimizer);
}

py::object ValueIn(const GraphSlot& slot) {
  const py::object owner = Checked(PyObject_CallNoArgs(slot.owner.ptr()));
  if (owner.is_none()) return {};
  const py::object fields = FieldsOf(owner);
  py::handle table = slot.kind == GraphSlot::kSetting ? ItemOf(fields, OwnerNames::Get().groups)
                                                      : py::handle(fields);
  if (slot.table) table = ItemOf(table, slot.table);
  return py::reinterpret_borrow<py::object>(ItemOf(table, slot.key));
}

bool HasChanged(const GraphSlot& slot, void* storage) {
  const py::object now = ValueIn(slot);
  if (!now) return false;
  // A child that lives on may only have been wrapped.
  if (slot.kind == GraphSlot::kChild) return slot.before().is_none();
  if (slot.before) return !IsSameSetting(slot.before.ptr(), now.ptr());
  if (!IsTensor(now.ptr())) return slot.kind == GraphSlot::kSetting;
  // A table that has grown is as good as the old one, for the sizes that were captured.
  return PlaceOf(now.ptr()).storage != storage &&
         torch.api.describe(Unwrap(now.ptr())).elements() == slot.elements;
}

}  // namespace devguard
