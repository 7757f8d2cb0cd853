#include "guard/simulator/kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>

#include "guard/compat/torch_versions.h"
#include "guard/simulator/captures.h"
#include "guard/simulator/device.h"
#include "guard/simulator/host_call.h"
#include "guard/simulator/memory.h"
#include "guard/simulator/ordinals.h"
#include "guard/simulator/recording.h"

namespace devguard::simulator {
namespace {

using Op = const c10::OperatorHandle&;
using Stack = torch::jit::Stack;

std::vector<c10::IValue> Pop(Op op, Stack* stack) {
  return torch::jit::pop(*stack, op.schema().arguments().size());
}

bool Given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

void EmitCopyBetween(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  const bool plain = target.dtype() == source.dtype() && target.sizes() == source.sizes() &&
                     target.strides() == source.strides() && target.is_non_overlapping_and_dense();
  const auto bytes = static_cast<int64_t>(target.nbytes());
  if (target.device() == source.device()) {
    // Anything else is a kernel, not a memcpy.
    if (plain && target.const_data_ptr() != source.const_data_ptr())
      EmitCopy(target.device(), TransferKind::kDeviceToDevice, bytes);
  } else if (target.is_cuda() && source.is_cuda()) {
    // torch has each device's stream wait for the other's around the copy.
    EmitOrder(target.device(), source.device());
    EmitCopy(source.device(), TransferKind::kPeer, bytes);
    EmitOrder(source.device(), target.device());
  } else {
    // A blocking copy converts on the host; any other converts on the GPU.
    const at::Tensor& on_wire = target.is_cuda() != non_blocking ? target : source;
    const at::Tensor& host = target.is_cuda() ? source : target;
    const c10::Device device = target.is_cuda() ? target.device() : source.device();
    // Anything else goes through a temporary on the host.
    const bool direct = host.is_non_overlapping_and_dense() && host.dtype() == on_wire.dtype() &&
                        host.numel() == target.numel();
    EmitCopy(device, target.is_cuda() ? TransferKind::kHostToDevice : TransferKind::kDeviceToHost,
             target.numel() * on_wire.element_size(), direct ? host.const_data_ptr() : nullptr,
             direct && IsPinned(host.const_data_ptr()) ? Memory::kPinned : Memory::kPageable);
    if (!non_blocking) EmitSync(device);
  }
}

void CheckCapturedCopy(const at::Tensor& host) {
  TORCH_CHECK(!compat::kCaptureNeedsPinnedMemory || IsPinned(host.const_data_ptr()),
              "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
              "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
              "pin_memory=True.");
}

// A graph does not keep host memory alive. Once that is freed, it goes on with the last values.
std::function<at::Tensor()> SideOfCopy(const at::Tensor& tensor, bool is_written,
                                       std::vector<Recording::Operand>& operands) {
  if (tensor.is_cuda()) {
    operands.push_back({tensor.storage(), OnHost(tensor), is_written});
    return [host = operands.back().host] { return host; };
  }
  CheckCapturedCopy(tensor);
  return [weak = tensor.storage().getWeakStorageImpl(), strides = tensor.strides().vec(),
          offset = tensor.storage_offset(), last = tensor.clone()] {
    c10::Storage storage(weak.lock());
    if (!storage) return last;
    at::Tensor now = Alias(last, std::move(storage));
    now.unsafeGetTensorImpl()->set_sizes_and_strides(last.sizes(), strides, offset);
    last.copy_(now);
    return now;
  };
}

void RecordCopy(Recording& recording, const at::Tensor& target, const at::Tensor& source) {
  std::vector<Recording::Operand> operands;
  const auto to = SideOfCopy(target, true, operands);
  const auto from = SideOfCopy(source, false, operands);
  const auto copy = [to, from] {
    const auto guard = BelowAutograd();
    to().copy_(from());
  };
  if (target.is_cuda()) recording.Save(target.storage()), copy();
  recording.Add(copy, operands);
}

void Copy(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  const at::Tensor& target = arguments[0].toTensor();
  const at::Tensor& source = arguments[1].toTensor();
  Resolve(c10::kCUDA);
  const auto guard = BelowAutograd();
  const c10::Device device = source.is_cuda() ? source.device() : target.device();
  if (const auto recording = target.numel() > 0 ? RecordingOfNewWork(device) : nullptr) {
    RecordCopy(*recording, target, source);
  } else {
    OnHost(target).copy_(OnHost(source));
  }
  if (target.numel() > 0) EmitCopyBetween(target, source, arguments[2].toBool());
  stack->emplace_back(target);
}

// The host has to learn a value, or how many elements the result has: `kReads` times `kBytes`, or
// one element.
template <int64_t kBytes, int kReads = 1>
void Reading(Op op, Stack* stack) {
  const at::Tensor input = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  RunOnHost(op, stack);
  for (int i = 0; i < kReads && input.is_cuda() && input.numel() > 0; ++i) {
    EmitCopy(input.device(), TransferKind::kDeviceToHost,
             kBytes > 0 ? kBytes : input.element_size());
    EmitSync(input.device());
  }
}

// It checks the repeats and reads their sum, unless it is told the size.
void RepeatInterleave(Op op, Stack* stack) {
  if (!stack->back().isNone()) return RunOnHost(op, stack);
  const at::Tensor repeats = torch::jit::peek(*stack, 0, 2).toTensor();
  Reading<0>(op, stack);
  EmitCopy(repeats.device(), TransferKind::kDeviceToHost, sizeof(bool));
  EmitSync(repeats.device());
}

// CUDA's kernels take only integer indices on the GPU, so masks are counted and the rest uploaded.
void Indexing(Op op, Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor self = given[0].toTensor();
  const c10::List<c10::IValue> indices = given[1].toList();
  // A mask with one value to write becomes masked_fill_.
  const bool fills = given.size() > 2 && given[2].toTensor().is_cpu() &&
                     given[2].toTensor().numel() == 1 && !given[3].toBool();
  RunOnHost(op, stack);
  for (const c10::IValue& index : indices.vec()) {
    if (!Given(index) || !self.is_cuda()) continue;
    const at::Tensor& tensor = index.toTensor();
    const bool is_mask = tensor.scalar_type() == c10::kBool;
    if (tensor.numel() == 0 || (tensor.is_cuda() && (!is_mask || fills))) continue;
    if (tensor.is_cuda()) {
      EmitCopy(self.device(), TransferKind::kDeviceToHost, sizeof(int32_t));
    } else {
      if (IsCapturing(self.device())) CheckCapturedCopy(tensor);
      const at::Tensor sent = is_mask && !fills ? tensor.nonzero() : tensor.contiguous();
      EmitCopy(self.device(), TransferKind::kHostToDevice, static_cast<int64_t>(sent.nbytes()),
               sent.const_data_ptr());
    }
    EmitSync(self.device());
  }
}

void RecordTensor(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  RecordStream(arguments[0].toTensor().storage().data_ptr(), arguments[1].toStream());
}

void NoCudnn(Op op, Stack* stack) {
  Pop(op, stack);
  stack->emplace_back(false);
}

// The CPU's kernel would draw from the CPU's generator.
void Dropout(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  const at::Tensor& input = arguments[0].toTensor();
  const double keep =
      arguments[2].toOptional<bool>().value_or(true) ? 1 - arguments[1].toDouble() : 1;
  at::Tensor mask = at::empty_like(input, input.options().dtype(c10::kBool)).bernoulli_(keep);
  torch::jit::push(*stack, input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask);
}

// torch widens half inputs inside CUDA's kernel, which the CPU's cannot do.
template <at::Tensor (*kKernel)(const at::Tensor&, int64_t, bool)>
void Softmax(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  const at::Tensor& input = arguments[0].toTensor();
  stack->emplace_back(kKernel(arguments[2].isNone() ? input : input.to(arguments[2].toScalarType()),
                              arguments[1].toInt(), false));
}

void Attention(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  const at::Tensor& query = arguments[0].toTensor();
  std::optional<at::Tensor> mask = arguments[3].toOptional<at::Tensor>();
  if (mask && mask->scalar_type() == c10::kBool) {
    mask = mask->new_zeros(mask->sizes(), query.scalar_type())
               .masked_fill(mask->logical_not(), -std::numeric_limits<double>::infinity());
  }
  const at::Tensor& key = arguments[1].toTensor();
  const auto restore = c10::make_scope_exit([] { attention_scores = {-1, -1}; });
  // If the scores have the shape of the operands, they cannot be told apart.
  if (query.dim() == 4 && key.dim() == 4 && query.size(-1) != key.size(-2) &&
      query.size(-1) != query.size(-2))
    attention_scores = {query.size(-2), key.size(-2)};
  stack->emplace_back(std::get<0>(at::_scaled_dot_product_attention_math(
      query, key, arguments[2].toTensor(), mask, arguments[4].toDouble(), arguments[5].toBool(),
      std::nullopt, arguments[6].toOptional<double>(), arguments[7].toBool())));
}

at::Tensor Biased(const c10::IValue& gates, const c10::IValue& bias) {
  return Given(bias) ? gates.toTensor().add(bias.toTensor()) : gates.toTensor();
}

// The last result of both cells is a workspace for CUDA's backward kernel, which is not needed.
void LstmCell(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  const auto gates =
      Biased(arguments[0], arguments[3]).add(Biased(arguments[1], arguments[4])).chunk(4, 1);
  const at::Tensor cell =
      gates[1].sigmoid().mul(arguments[2].toTensor()).add(gates[0].sigmoid().mul(gates[2].tanh()));
  torch::jit::push(*stack, gates[3].sigmoid().mul(cell.tanh()), cell, cell.new_empty({0}));
}

void GruCell(Op op, Stack* stack) {
  const auto arguments = Pop(op, stack);
  const auto input = Biased(arguments[0], arguments[3]).chunk(3, 1);
  const auto hidden = Biased(arguments[1], arguments[4]).chunk(3, 1);
  const at::Tensor reset = input[0].add(hidden[0]).sigmoid();
  const at::Tensor update = input[1].add(hidden[1]).sigmoid();
  const at::Tensor fresh = input[2].add(reset.mul(hidden[2])).tanh();
  torch::jit::push(*stack, arguments[2].toTensor().sub(fresh).mul(update).add(fresh),
                   fresh.new_empty({0}));
}

constexpr OwnKernel kOwnKernels[] = {
    {"aten::copy_", "", Copy, false},
    {"aten::_local_scalar_dense", "", Reading<0>, false},
    {"aten::nonzero", "", Reading<sizeof(int32_t)>, false},
    {"aten::masked_select", "", Reading<sizeof(int32_t)>, false},
    {"aten::equal", "", Reading<sizeof(bool)>, false},
    {"aten::_unique2", "", Reading<sizeof(int64_t)>, false},
    {"aten::unique_consecutive", "", Reading<sizeof(int64_t)>, false},
    {"aten::bincount", "", Reading<0, 2>, false},
    {"aten::repeat_interleave", "Tensor", RepeatInterleave, false},
    {"aten::index", "Tensor", Indexing, false},
    {"aten::_index_put_impl_", "", Indexing, false},
    {"aten::record_stream", "", RecordTensor, false},
    {"aten::_use_cudnn_ctc_loss", "", NoCudnn, false},
    {"aten::_use_cudnn_ctc_loss", "Tensor", NoCudnn, false},
    {"aten::_use_miopen_ctc_loss", "", NoCudnn, false},
    {"aten::_use_miopen_ctc_loss", "Tensor", NoCudnn, false},
    {"aten::native_dropout", "", Dropout, false},
    // These pick a backend by device type, so the choice has to be made on the host too. Not so
    // aten::convolution: the tracer skips it, and has to see its inner call with the same tensors.
    {"aten::_convolution", "", RunOnHost, false},
    {"aten::convolution_backward", "", RunOnHost, false},
    {"aten::_validate_sparse_coo_tensor_args", "", RunOnHost, true},
    {"aten::softmax", "int", Softmax<at::_softmax>, true},
    {"aten::log_softmax", "int", Softmax<at::_log_softmax>, true},
    {"aten::scaled_dot_product_attention", "", Attention, true},
    {"aten::_thnn_fused_lstm_cell", "", LstmCell, true},
    {"aten::_thnn_fused_gru_cell", "", GruCell, true},
};

}  // namespace

c10::ArrayRef<OwnKernel> OwnKernels() { return kOwnKernels; }

}  // namespace devguard::simulator
