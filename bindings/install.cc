#include "bindings/install.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "bindings/backward.h"
#include "bindings/host_arguments.h"
#include "bindings/host_read.h"
#include "bindings/missing_device.h"
#include "bindings/moved_leaves.h"
#include "bindings/operator_names.h"
#include "bindings/operators.h"
#include "bindings/optimizers.h"
#include "bindings/recipes.h"
#include "bindings/scopes.h"
#include "bindings/tensors.h"
#include "bindings/torchscript.h"
#include "bindings/tracking.h"

namespace devguard {
namespace {

Handler HandlerFor(absl::string_view name) {
  if (name == "numpy") return GuardNumpy;
  if (name == "pin_memory") return GuardPinning;
  if (name == "copy_") return GuardCopyInPlace;
  if (name == "retain_grad") return GuardRetainGrad;
  return IsArithmetic(name) ? GuardArithmetic : GuardOperator;
}

void HookOperators(py::handle namespace_dict) {
  for (py::handle member : namespace_dict.attr("values")()) {
    const py::object function = Py_IS_TYPE(member.ptr(), &PyStaticMethod_Type)
                                    ? member.attr("__func__")
                                    : py::reinterpret_borrow<py::object>(member);
    PyMethodDef* definition = DefinitionOf(function.ptr());
    if (definition == nullptr || NeedsNoHook(definition->ml_name)) continue;
    Hook& hook = HookDefinition(*definition, definition->ml_name, HandlerFor(definition->ml_name));
    DescribeOperator(definition->ml_name, hook);
    hook.plain =
        (hook.handler == GuardOperator || hook.handler == GuardArithmetic) && !hook.takes_host_data;
  }
}

// Each torch.ops function is a pybind11 object with a definition of its own.
void HookOpsFunction(py::handle function, absl::string_view qualified_name) {
  PyMethodDef* definition = DefinitionOf(function.ptr());
  // Optimizers mark each step for the profiler, with no tensor.
  if (definition == nullptr || absl::StartsWith(qualified_name, "profiler::")) return;
  // They all share one C function, and so one hook, which cannot know what each of them does.
  Hook& hook = HookDefinition(*definition, "torch.ops", GuardOperator);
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

Hook& HookRequired(py::handle owner, const char* name, Handler handler) {
  Hook* hook = HookIfPresent(owner.ptr(), name, handler);
  if (hook == nullptr)
    throw std::runtime_error(std::string(name) + " is not a C function in this torch");
  return *hook;
}

void HookTorchOps(py::handle torch_c) {
  HookRequired(torch_c, "_jit_get_operation", AfterOpsLookup);
  HookRequired(torch_c, "_get_operation_overload", AfterOpsLookup);
  for (const py::handle known : PythonFunction("torch_ops", "resolved_functions")()) {
    const auto [name, function] = known.cast<std::pair<std::string, py::handle>>();
    HookOpsFunction(function, name);
  }
}

void HookTensorSlots(py::handle torch_module) {
  HookSlot(
      torch.tensor_base,
      [](PyTypeObject* type) {
        return reinterpret_cast<void**>(&type->tp_as_mapping->mp_subscript);
      },
      Hook::kOne, "__getitem__", GuardIndexing)
      .access = Hook::kReads;
  HookSlot(
      torch.tensor_base,
      [](PyTypeObject* type) {
        return reinterpret_cast<void**>(&type->tp_as_mapping->mp_ass_subscript);
      },
      Hook::kSetItem, "__setitem__", GuardOperator)
      .access = Hook::kWrites;
  const SlotFinder constructor = [](PyTypeObject* type) {
    return reinterpret_cast<void**>(&type->tp_new);
  };
  HookSlot(torch.tensor_base, constructor, Hook::kTupleAndDict, "Tensor", GuardConstructor);
  for (const py::handle legacy : torch_module.attr("_tensor_classes")) {
    HookSlot(reinterpret_cast<PyTypeObject*>(legacy.ptr()), constructor, Hook::kTupleAndDict,
             "legacy constructor", GuardConstructor);
  }
  for (const char* name : {"grad", "_grad"}) {
    HookPointer(reinterpret_cast<void**>(&TensorProperty(name).set), Hook::kSetter, "grad",
                GuardGradAssignment)
        .dormant = true;
  }
}

}  // namespace

void InstallHooks(const std::string& library) {
  if (torch.loaded()) return;  // The Python layer may have been reloaded.
  torch_is_imported = true;
  const Inside inside;
  LoadTorch(library);
  StartTracking();
  const py::module_ module = py::module_::import("torch");
  const py::object torch_c = module.attr("_C");
  for (const char* name :
       {"TensorBase", "_VariableFunctionsClass", "_nn", "_linalg", "_fft", "_special", "_sparse"}) {
    HookOperators(torch_c.attr(name).attr("__dict__"));
  }
  HookTensorSlots(module);
  HookTorchOps(torch_c);
  HookRequired(torch_c.attr("_ImperativeEngine"), "run_backward", GuardBackward);
  HookRequired(torch_c, "_group_tensors_by_device_and_dtype", GuardGrouping).dormant = true;
  HookRequired(torch_c.attr("Generator"), "set_state", GuardRngState);
  // TorchScript is on its way out of torch.
  for (const char* type : {"ScriptFunction", "ScriptMethod"}) {
    if (py::hasattr(torch_c, type)) HookRequired(torch_c.attr(type), "__call__", GuardScript);
  }
  for (const char* name : {"_cuda_setDevice", "_cuda_exchangeDevice", "_cuda_maybeExchangeDevice",
                           "_accelerator_setDeviceIndex", "_accelerator_exchangeDevice",
                           "_accelerator_maybeExchangeDevice"}) {
    if (Hook* hook = HookIfPresent(torch_c.ptr(), name, GuardSetDevice)) hook->dormant = true;
  }
  if (PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy")) {
    if (Hook* hook = HookIfPresent(numpy, "from_dlpack", GuardDlpack)) hook->dormant = true;
  }
  WatchCustomFunctions();
  WatchForks();
  PythonFunction("objects", "use_torch")(module);
  PythonFunction("checkpoints", "watch")();
  PythonFunction("derived", "watch")();
  PythonFunction("dynamo", "watch")();
  PythonFunction("recomputation", "watch")();
  PythonFunction("optimizers", "watch")();
}

}  // namespace devguard
