#include "guard/torch/accesses.h"

#include <ATen/core/Tensor.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/graph_task.h>

#include "guard/torch/allocations.h"
#include "guard/torch/inspect.h"
#include "guard/torch/muting.h"
#include "guard/torch/schemas.h"

namespace devguard {
namespace {

const AccessSink* operator_sink = nullptr;  // It stays set for operators that are still running.
at::CallbackHandle callback_handle = at::INVALID_CALLBACK_HANDLE;

// The outermost of this thread's running operators that touches data.
struct Outermost {
  const at::RecordFunction* call;
  bool is_collective;
};
constinit thread_local Outermost outermost{};

class Operands {
 public:
  void Add(const c10::IValue& value, const DataUse::Argument& argument) {
    if (value.isTensor()) return Add(*value.toTensor().unsafeGetTensorImpl(), argument);
    if (!value.isList()) return;
    for (const c10::IValue& item : value.toListRef()) Add(item, argument);
  }

  [[gnu::hot]] void Add(const c10::TensorImpl& tensor, const DataUse::Argument& argument) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kWrappers({Key::Python, Key::FuncTorchBatched, Key::Batched,
                                             Key::FuncTorchGradWrapper, Key::Functionalize});
    has_wrapper |= tensor.key_set().has_any(kWrappers);
    if (!IsPlain(tensor) || tensor.numel() == 0) return;
    c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
    const bool is_on_gpu = data.device().is_cuda();
    if (data.get() == nullptr || !(is_on_gpu || data.device().is_cpu())) return;
    if (is_on_gpu && data.device().index() != stream.gpu)
      stream = CurrentStreamOf(data.device(), *operator_sink);
    const auto element = static_cast<int64_t>(tensor.itemsize());
    all.push_back(
        {.storage = storage,
         .storage_address = reinterpret_cast<uintptr_t>(data.get()),
         .storage_bytes = storage->sym_nbytes().maybe_as_int().value_or(0),
         .offset_bytes = tensor.storage_offset() * element,
         .element_bytes = element,
         .dims = tensor.sizes().size(),
         .sizes = tensor.sizes().data(),
         .strides = tensor.strides().data(),
         .dense_bytes = tensor.is_non_overlapping_and_dense() ? tensor.numel() * element : 0,
         .stream = is_on_gpu ? stream : TorchStream{},
         .is_on_gpu = is_on_gpu,
         .writes = argument.writes,
         .is_number = tensor.is_wrapped_number(),
         .is_partial = argument.is_partial});
  }

  // Host memory reaches a GPU's operator by a copy on its stream, unless the host has to read it as
  // a number or to pack it first. Returns whether there is host memory beside a GPU's.
  bool SendHostOperands(bool is_copy) {
    bool crosses = false;
    for (TensorAccess& operand : all) {
      if (operand.is_on_gpu || stream.gpu < 0) continue;
      crosses = true;
      if (operand.dense_bytes > 0 && (is_copy || operand.dims > 0)) operand.stream = stream;
    }
    return crosses;
  }

  // A collective that works in place may leave the input's part of its result alone.
  void SpareInputs() {
    for (TensorAccess& result : all) {
      result.is_partial |=
          result.writes && std::ranges::any_of(all, [&](const TensorAccess& other) {
            return !other.writes && other.storage == result.storage;
          });
    }
  }

  void Report(const char* name, OperatorAccesses::Kind kind, bool is_nested, bool draws = false) {
    // Inside a kernel, torch and the simulator use host memory in their own ways.
    if (is_nested)
      all.erase(std::remove_if(all.begin(), all.end(),
                               [](const TensorAccess& operand) { return !operand.is_on_gpu; }),
                all.end());
    if (is_nested && all.empty()) return;
    operator_sink->begin({name, kind, is_nested, torch::autograd::get_current_graph_task_id() != -1,
                          draws, all.data(), all.size()});
  }

  c10::SmallVector<TensorAccess, 32> all;
  TorchStream stream;
  bool has_wrapper = false;
};

[[gnu::hot]] std::unique_ptr<at::ObserverContext> BeforeOperator(const at::RecordFunction& call) {
  const DataUse* use = DataUseOf(call);
  MuteIfIdle(call, use);
  Outermost& outer = outermost;
  // Under a mode or for a wrapper, the real work comes by as further operators.
  if (use == nullptr || !use->has_kernel || outer.is_collective ||
      c10::impl::dispatch_mode_enabled())
    return nullptr;
  const c10::ArrayRef<const c10::IValue> inputs = call.inputs();
  Operands operands;
  for (const DataUse::Argument& argument : use->arguments) {
    if (argument.position < inputs.size()) operands.Add(inputs[argument.position], argument);
  }
  if (operands.has_wrapper) return nullptr;
  // Before torch 2.8, collectives have no such argument and always use the backend's stream.
  const auto position = static_cast<size_t>(use->async_position);
  const bool is_async = position < inputs.size()
                            ? inputs[position].isBool() && inputs[position].toBool()
                            : use->is_collective;
  const bool crosses = operands.SendHostOperands(use->is_copy);
  auto kind =
      use->is_copy && crosses && is_async ? OperatorAccesses::kAsyncCopy : OperatorAccesses::kPlain;
  if (use->is_collective) {
    operands.SpareInputs();
    kind = is_async ? OperatorAccesses::kAsyncCollective : OperatorAccesses::kCollective;
  }
  const bool is_nested = outer.call != nullptr;
  if (is_nested && use->is_collective) return nullptr;
  if (!is_nested) outer = {&call, use->is_collective};
  operands.Report(use->name, kind, is_nested, use->draws);
  return nullptr;
}

[[gnu::hot]] void AfterOperator(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (outermost.call != &call) return;
  outermost = {};
  operator_sink->end();
}

}  // namespace

void ObserveOperators(const AccessSink* sink) {
  if ((sink != nullptr) == (callback_handle != at::INVALID_CALLBACK_HANDLE)) return;
  if (sink == nullptr) {
    at::removeCallback(std::exchange(callback_handle, at::INVALID_CALLBACK_HANDLE));
    return UnmuteOperators();
  }
  operator_sink = sink;
  callback_handle = at::addGlobalCallback(at::RecordFunctionCallback(BeforeOperator, AfterOperator)
                                              .needsInputs(true)
                                              .scopes({at::RecordScope::FUNCTION}));
}

void ReportRead(c10::TensorImpl& tensor, const char* name) {
  if (callback_handle == at::INVALID_CALLBACK_HANDLE) return;
  Operands operands;
  operands.Add(tensor, {});
  operands.Report(name, OperatorAccesses::kPlain, /*is_nested=*/true);
}

}  // namespace devguard
