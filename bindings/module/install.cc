// Which of torch's entry points get which hook.

#include "absl/strings/match.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/tensor_copies.h"
#include "bindings/guard/tensors.h"
#include "bindings/module/parts.h"
#include "bindings/repair/operators.h"
#include "bindings/rules/host_snapshots.h"

namespace devguard {
namespace {

PyObject* GuardCopyInPlace(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (result == nullptr || call.positional().empty() || !IsTensor(call.positional().front()))
    return result;
  PyObject* source = call.positional().front();
  if (PlaceOf(source).device == PlaceOf(call.self()).device) return result;
  ContainAll(Part::kOrigins, [&] { NoteCopy(source, call.self(), CurrentCallerWithGil()); });
  return result;
}

// A function that an observer has hooked keeps that hook.
void HookOperators(py::handle namespace_dict) {
  for (py::handle member : namespace_dict.attr("values")()) {
    const py::object function = Py_IS_TYPE(member.ptr(), &PyStaticMethod_Type)
                                    ? member.attr("__func__")
                                    : py::reinterpret_borrow<py::object>(member);
    PyMethodDef* definition = DefinitionOf(function.ptr());
    if (definition == nullptr || NeedsNoHook(definition->ml_name)) continue;
    Hook& hook = HookDefinition(*definition, definition->ml_name, GuardOperator);
    DescribeOperator(definition->ml_name, hook);
    hook.plain = (hook.plain || hook.interceptor == GuardOperator) && !hook.takes_host_data;
  }
}

// Each torch.ops function is a pybind11 object with a definition of its own.
void HookOpsFunction(py::handle function, absl::string_view qualified_name) {
  PyMethodDef* definition = DefinitionOf(function.ptr());
  // Optimizers mark each step for the profiler, with no tensor.
  if (definition == nullptr || absl::StartsWith(qualified_name, "profiler::")) return;
  // They all share one C function, and so one hook, which cannot know what each of them does.
  // Those that may return their input in place of a copy get a second one.
  const bool moves = qualified_name == "aten::to" || qualified_name == "aten::type_as";
  Hook& hook = HookDefinition(*definition, "torch.ops", moves ? GuardMove : GuardOperator);
  hook.sees_host_results = moves;
  hook.access = Hook::kUnknown;
  hook.traces = Hook::kMayLeaveSome;
  hook.plain = true;
}

// Takes the operator's name, and returns a tuple that starts with its function.
PyObject* AfterOpsLookup(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr && PyTuple_Check(result) && !call.positional().empty()) {
    ContainAll(Part::kGuard, [&] {
      HookOpsFunction(PyTuple_GET_ITEM(result, 0),
                      py::cast<std::string>(call.positional().front()));
    });
  }
  return result;
}

void HookTorchOps() {
  HookPrivate(PrivateFunction::kLookUpOperator, AfterOpsLookup);
  for (const auto& [name, function] : python.resolved_operators()) HookOpsFunction(function, name);
}

}  // namespace

void InstallHooks(const std::string& library) {
  if (torch.loaded()) return;  // The Python layer may have been reloaded.
  torch_is_imported = true;
  const InsideGuard inside;
  LoadTorch(library);
  StartTracking();

  Notify<&Observer::install>();
  HookRequired(TensorBaseType(), "copy_", GuardCopyInPlace);
  for (const py::object& owner : OperatorNamespaces()) HookOperators(owner.attr("__dict__"));
  HookTorchOps();
  python.watch_torch(TorchModule());
}

}  // namespace devguard
