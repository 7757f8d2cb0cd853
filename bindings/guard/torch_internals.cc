#include "bindings/guard/torch_internals.h"

#include <stdexcept>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "bindings/cpython/frames.h"

namespace devguard {
namespace {

py::handle TorchC() {
  static PyObject* const module = py::object(TorchModule().attr("_C")).release().ptr();
  return module;
}

py::object TorchAutograd() { return TorchC().attr("_autograd"); }

}  // namespace

py::handle TorchModule() {
  static PyObject* module = nullptr;
  if (module == nullptr) module = py::module_::import("torch").release().ptr();
  return module;
}

py::object TorchCuda() { return TorchModule().attr("cuda"); }

py::object TensorBaseType() { return TorchC().attr("TensorBase"); }

std::vector<py::object> OperatorNamespaces() {
  std::vector<py::object> found = {TensorBaseType()};
  for (const char* name :
       {"_VariableFunctionsClass", "_nn", "_linalg", "_fft", "_special", "_sparse"})
    found.emplace_back(TorchC().attr(name));
  return found;
}

PyTypeObject* CudaErrorType() {
  const py::object type = py::getattr(TorchModule(), "AcceleratorError", py::none());
  return type.is_none() ? nullptr : reinterpret_cast<PyTypeObject*>(type.ptr());
}

py::object LegacyTensorTypes() { return TorchModule().attr("_tensor_classes"); }

py::object CustomBackwardType() {
  return py::module_::import("torch.autograd.function").attr("BackwardCFunction");
}

PyGetSetDef* TensorProperty(const std::string& name) {
  const auto* base = reinterpret_cast<PyTypeObject*>(TensorBaseType().ptr());
  for (PyGetSetDef* member = base->tp_getset; member->name != nullptr; ++member) {
    if (member->name == name) return member;
  }
  throw std::runtime_error("Tensor." + name + " is not a C property in this torch");
}

std::vector<PyGetSetDef*> GradProperties() {
  return {TensorProperty("grad"), TensorProperty("_grad")};
}

std::vector<Hook*> HookPrivate(PrivateFunction function, Interceptor interceptor) {
  std::vector<Hook*> hooks;
  const auto required = [&](py::handle owner, const char* name) {
    hooks.push_back(&HookRequired(owner, name, interceptor));
  };
  // A build without CUDA lacks most of these.
  const auto optional = [&](py::handle owner, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (Hook* hook = HookIfPresent(owner.ptr(), name, interceptor)) hooks.push_back(hook);
    }
  };
  const auto of_graphs = [&](const char* name) {
    for (const char* type : {"_CUDAGraph", "_acceleratorGraph"})
      optional(py::getattr(TorchC(), type, py::none()), {name});
    optional(simulated_calls, {name});
  };
  switch (function) {
    case PrivateFunction::kLookUpOperator:
      required(TorchC(), "_jit_get_operation");
      required(TorchC(), "_get_operation_overload");
      break;
    case PrivateFunction::kRunBackward:
      required(TorchC().attr("_ImperativeEngine"), "run_backward");
      break;
    case PrivateFunction::kGroupTensorsByDevice:
      required(TorchC(), "_group_tensors_by_device_and_dtype");
      break;
    case PrivateFunction::kSetDevice:
      optional(TorchC(), {"_cuda_setDevice", "_cuda_exchangeDevice", "_cuda_maybeExchangeDevice",
                          "_accelerator_setDeviceIndex", "_accelerator_exchangeDevice",
                          "_accelerator_maybeExchangeDevice"});
      break;
    case PrivateFunction::kSetStream:
      optional(TorchC(), {"_cuda_setStream", "_accelerator_setStream"});
      break;
    case PrivateFunction::kNewStream:
      for (const char* name : {"Stream", "_CudaStreamBase"}) {
        const py::object type = py::getattr(TorchC(), name, py::none());
        // A build without CUDA has a class in Python in place of the second.
        if (!PyType_Check(type.ptr()) ||
            !PyCFunction_Check(py::object(type.attr("__dict__").attr("get")("__new__")).ptr()))
          continue;
        auto* slot = reinterpret_cast<void**>(&reinterpret_cast<PyTypeObject*>(type.ptr())->tp_new);
        hooks.push_back(&HookPointer(slot, Hook::kTupleAndDict, name, interceptor));
      }
      break;
    case PrivateFunction::kRunCollective:
      optional(py::getattr(py::getattr(TorchC(), "_distributed_c10d", py::none()), "ProcessGroup",
                           py::none()),
               {"allreduce", "allreduce_coalesced", "allgather", "_allgather_base",
                "all_gather_single", "alltoall", "alltoall_base", "all_to_all_single", "broadcast",
                "gather", "reduce", "reduce_scatter", "_reduce_scatter_base",
                "reduce_scatter_single", "scatter", "send", "recv"});
      break;
    case PrivateFunction::kStartCuda:
      optional(TorchC(), {"_cuda_init"});
      break;
    case PrivateFunction::kPrepareProfiler:
      optional(TorchAutograd(), {"_prepare_profiler"});
      break;
    case PrivateFunction::kDisableProfiler:
      optional(TorchAutograd(), {"_disable_profiler"});
      break;
    case PrivateFunction::kEnterCompiledCode:
      optional(TorchC().attr("_dynamo").attr("eval_frame"), {"set_eval_frame"});
      break;
    case PrivateFunction::kStartObserver:
      optional(TorchAutograd(), {"_enable_profiler", "_enable_profiler_legacy"});
      optional(TorchC().attr("_profiler"), {"_enable_execution_trace_observer"});
      break;
    case PrivateFunction::kBeginCapture:
      of_graphs("capture_begin");
      break;
    case PrivateFunction::kEndCapture:
      of_graphs("capture_end");
      of_graphs("capture_end_post");
      break;
    case PrivateFunction::kStopCapture:
      of_graphs("capture_end_pre");
      break;
    case PrivateFunction::kReplayGraph:
      of_graphs("replay");
      break;
    case PrivateFunction::kResetGraph:
      of_graphs("reset");
      break;
    case PrivateFunction::kResizeStorage:
      optional(TorchC().attr("StorageBase"), {"resize_"});
      optional(simulated_calls, {"resize_"});
      break;
    case PrivateFunction::kEmptyCache:
      optional(TorchC(), {"_cuda_emptyCache", "_accelerator_emptyCache"});
      optional(simulated_calls, {"empty_cache"});
      break;
    case PrivateFunction::kClearWorkspaces:
      optional(TorchC(), {"_cuda_clearCublasWorkspaces"});
      break;
    case PrivateFunction::kExportTensor:
      optional(TorchC(), {"_to_dlpack", "_to_dlpack_versioned"});
      break;
    case PrivateFunction::kWrapForTransform:
      optional(TorchC().attr("_functorch"), {"_add_batch_dim", "_wrap_for_grad"});
      break;
    case PrivateFunction::kMakeSubclass:
      required(TensorBaseType(), "_make_subclass");
      break;
  }
  return hooks;
}

Hook& HookRequired(py::handle owner, const char* name, Interceptor interceptor) {
  Hook* hook = HookIfPresent(owner.ptr(), name, interceptor);
  if (hook == nullptr)
    throw std::runtime_error(std::string(name) + " is not a C function in this torch");
  return *hook;
}

void* TensorImplOf(py::handle tensor) { return PyLong_AsVoidPtr(tensor.attr("_cdata").ptr()); }

int64_t VersionOf(py::handle tensor) { return tensor.attr("_version").cast<int64_t>(); }

py::object BaseOf(py::handle tensor) {
  py::object base = tensor.attr("_base");
  return base.is_none() ? py::reinterpret_borrow<py::object>(tensor) : base;
}

int64_t SequenceNumberOf(py::handle autograd_node) {
  return autograd_node.attr("_sequence_nr")().cast<int64_t>();
}

std::vector<py::object> SavedTensorsOf(py::handle autograd_node) {
  static PyObject* const saved_type =
      py::object(TorchAutograd().attr("SavedTensor")).release().ptr();
  static auto* const names_by_type = new absl::flat_hash_map<PyObject*, py::list>;
  const py::handle type = py::type::handle_of(autograd_node);
  const auto [names, added] = names_by_type->try_emplace(type.ptr());
  if (added) {
    for (const py::handle name : Checked(PyObject_Dir(type.inc_ref().ptr()))) {
      if (name.cast<std::string>().starts_with("_raw_saved_")) names->second.append(name);
    }
  }
  std::vector<py::object> tensors;
  for (const py::handle name : py::list(names->second)) {
    const py::object saved = py::getattr(autograd_node, name, py::none());
    for (const py::handle one :
         PyTuple_Check(saved.ptr()) ? py::tuple(saved) : py::tuple(py::make_tuple(saved))) {
      if (py::type::handle_of(one).ptr() == saved_type)
        tensors.push_back(py::reinterpret_borrow<py::object>(one));
    }
  }
  return tensors;
}

py::object DataOfSaved(py::handle saved) { return py::getattr(saved, "data", py::none()); }

void* SavedVariableOf(py::handle saved) {
  return reinterpret_cast<py::detail::instance*>(saved.ptr())->simple_value_holder[0];
}

bool HasTorchFunction(PyObject* tensor) {
  static PyObject* const function =
      py::object(TorchC().attr("_has_torch_function_unary")).release().ptr();
  return Checked(PyObject_CallOneArg(function, tensor)).ptr() == Py_True;
}

bool LeftTheOperator(const Error& error) {
  if (!error.passed_through_python()) return false;
  constexpr absl::string_view kWayToKernel[] = {"torch._ops", "torch._library.autograd",
                                                "torch._library.custom_ops",
                                                "torch.autograd.function"};
  py::object frame;
  for (auto trace = py::reinterpret_borrow<py::object>(error.traceback()); !trace.is_none();
       trace = trace.attr("tb_next")) {
    frame = trace.attr("tb_frame");
    const py::str module(frame.attr("f_globals").attr("get")("__name__"));
    if (!absl::c_linear_search(kWayToKernel, Utf8(module))) return true;
  }
  return Utf8(frame.attr("f_code").attr("co_name")) != "redispatch";
}

bool IsAskedByTorch(absl::Span<const absl::string_view> interfaces) {
  for (const Frame& frame : Stack::Capture().frames) {
    const std::string file = Utf8(reinterpret_cast<PyCodeObject*>(frame.code())->co_filename);
    const auto is_in = [&](absl::string_view part) { return absl::StrContains(file, part); };
    if (frame.kind() != CodeKind::kFramework && !is_in("/contextlib.py")) return false;
    if (is_in("/torch/") && absl::c_none_of(interfaces, is_in)) return true;
  }
  return false;
}

bool IsCapturingGraph() {
  static PyObject* const name = PyUnicode_InternFromString("_cuda_isCurrentStreamCapturing");
  return Checked(PyObject_CallMethodNoArgs(TorchC().ptr(), name)).ptr() == Py_True;
}

std::pair<uint64_t, uint64_t> PoolOfGraph(py::handle graph) {
  return graph.attr("pool")().cast<std::pair<uint64_t, uint64_t>>();
}

bool IsInBadFork() { return TorchCuda().attr("_is_in_bad_fork")().cast<bool>(); }

bool ProfilerIsRunning() { return TorchAutograd().attr("_profiler_enabled")().cast<bool>(); }

bool UsesDeterministicAlgorithms() {
  return TorchC().attr("_get_deterministic_algorithms")().cast<bool>();
}

py::object DisableTorchFunction() { return TorchC().attr("DisableTorchFunction")(); }

py::object SetDynamoCallback(py::handle callback) {
  return TorchC().attr("_dynamo").attr("eval_frame").attr("set_eval_frame")(callback);
}

py::object SetScriptOptimizing(py::handle on) {
  return TorchC().attr("_get_graph_executor_optimize")(on);
}

std::vector<py::object> ScriptCallableTypes() {
  std::vector<py::object> types;
  for (const char* name : {"ScriptFunction", "ScriptMethod"}) {
    if (py::hasattr(TorchC(), name)) types.emplace_back(TorchC().attr(name));
  }
  return types;
}

}  // namespace devguard
