// The private names of torch's that the bindings share. A few others are beside their use, as
// docs/architecture.md says. Everything here needs the GIL, and may throw.
#ifndef DEVGUARD_BINDINGS_GUARD_TORCH_INTERNALS_H_
#define DEVGUARD_BINDINGS_GUARD_TORCH_INTERNALS_H_

#include <cstdint>
#include <vector>

#include "bindings/cpython/python_error.h"
#include "bindings/cpython/trampolines.h"

namespace devguard {

// False while only other libraries' adapters are running.
inline bool torch_is_imported = false;

// torch and torch.cuda as they were hooked. A test may put a stub in sys.modules later.
py::handle TorchModule();
py::object TorchCuda();

py::object TensorBaseType();
// The classes and modules that hold torch's operators as C functions.
std::vector<py::object> OperatorNamespaces();
PyTypeObject* CudaErrorType();    // Null where torch raises a plain RuntimeError.
py::object LegacyTensorTypes();   // torch.FloatTensor and its kin.
py::object CustomBackwardType();  // The base of each autograd.Function's backward node.
std::vector<py::object> ScriptCallableTypes();  // Empty once torch has dropped TorchScript.
std::vector<PyGetSetDef*> GradProperties();     // Tensor.grad first, and then its alias.
PyGetSetDef* TensorProperty(const std::string& name);

// What the simulator calls in place of some of the functions below.
inline py::handle simulated_calls;

// Private functions that are hooked. Each may stand for several of torch's.
enum class PrivateFunction : uint8_t {
  kLookUpOperator,  // For torch.ops.
  kRunBackward,
  kGroupTensorsByDevice,
  kSetDevice,
  kSetStream,
  kNewStream,
  kRunCollective,
  kStartCuda,
  kPrepareProfiler,
  kDisableProfiler,
  kEnterCompiledCode,
  kStartObserver,  // Of operators, such as the profiler.
  kBeginCapture,
  kStopCapture,  // Newer releases end a capture in two steps, of which this is the first.
  kEndCapture,
  kReplayGraph,
  kResetGraph,
  kResizeStorage,
  kEmptyCache,
  kClearWorkspaces,
  kExportTensor,
  kWrapForTransform,
  kMakeSubclass,  // Behind nn.Parameter().
};
// Returns the hooks. Throws if this torch lacks a function that every build should have.
std::vector<Hook*> HookPrivate(PrivateFunction function, Interceptor interceptor);
// The same for a public one.
Hook& HookRequired(py::handle owner, const char* name, Interceptor interceptor);

void* TensorImplOf(py::handle tensor);
inline void* StorageImplOf(py::handle storage) { return TensorImplOf(storage); }  // The same name.
int64_t VersionOf(py::handle tensor);  // It grows with each write.
py::object BaseOf(py::handle tensor);  // The tensor that it is a view of, or else itself.
int64_t SequenceNumberOf(py::handle autograd_node);
// The node's SavedTensor objects, and two ways into one that do not unpack it.
std::vector<py::object> SavedTensorsOf(py::handle autograd_node);
py::object DataOfSaved(py::handle saved);
void* SavedVariableOf(py::handle saved);
// The dicts in which a module keeps its parameters and buffers, and its layers.
inline bool IsTableOfState(const std::string& name) {
  return name == "_parameters" || name == "_buffers";
}
inline bool IsTableOfModules(const std::string& name) { return name == "_modules"; }
bool HasTorchFunction(PyObject* tensor);
// Whether Python code ran inside the failed call, other than torch's own way from an operator to
// its kernel. An operator whose autograd is registered in Python takes that way.
bool LeftTheOperator(const Error& error);
// Whether torch's own code has asked for the running call, through files with these parts in
// their paths. Otherwise the program or a library has.
bool IsAskedByTorch(absl::Span<const absl::string_view> interfaces);
bool IsCapturingGraph();
std::pair<uint64_t, uint64_t> PoolOfGraph(py::handle graph);  // Its capture has just ended.
bool IsInBadFork();  // This process was forked after CUDA had started.
bool ProfilerIsRunning();
bool UsesDeterministicAlgorithms();

py::object DisableTorchFunction();  // A context manager.
// These two return the previous value.
py::object SetDynamoCallback(py::handle callback);
py::object SetScriptOptimizing(py::handle on);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_TORCH_INTERNALS_H_
