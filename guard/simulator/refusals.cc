#include "guard/simulator/refusals.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <string_view>

#include "guard/simulator/ordinals.h"

namespace devguard::simulator {
namespace {

struct Argument {
  std::string_view op;  // Without a trailing underscore.
  std::string_view name;
};

// CUDA's kernels take these from the CPU.
constexpr Argument kHostTensors[] = {{"index", "indices"},
                                     {"_index_put_impl", "indices"},
                                     {"bernoulli", "p"},
                                     {"bernoulli", "self"},
                                     {"bernoulli", "out"},
                                     {"_ctc_loss", "input_lengths"},
                                     {"_ctc_loss", "target_lengths"},
                                     {"_ctc_loss_backward", "input_lengths"},
                                     {"_ctc_loss_backward", "target_lengths"},
                                     {"is_set_to", "self"},
                                     {"is_set_to", "tensor"}};

// And these if they have no dimensions, as pointwise operators take any input.
constexpr Argument kHostScalars[] = {{"masked_fill", "value"}, {"index_fill", "value"},
                                     {"fill", "value"},        {"_index_put_impl", "values"},
                                     {"floor_divide", "self"}, {"floor_divide", "other"},
                                     {"rsub", "self"},         {"rsub", "other"},
                                     {"linspace", "start"},    {"linspace", "end"},
                                     {"_fused_adam", "lr"},    {"_fused_adamw", "lr"},
                                     {"_fused_sgd", "lr"},     {"_fused_adagrad", "lr"}};

bool Listed(c10::ArrayRef<Argument> table, const c10::OperatorHandle& op,
            const c10::Argument& argument) {
  std::string_view name = op.schema().name();
  name.remove_prefix(name.find("::") + 2);
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::any_of(table.begin(), table.end(), [&](const Argument& entry) {
    return entry.op == name && entry.name == argument.name();
  });
}

bool MayStayOnHost(const c10::OperatorHandle& op, const c10::Argument& argument,
                   const at::Tensor& tensor) {
  if (Listed(kHostTensors, op, argument)) return true;
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) return false;
  return tensor.dim() == 0 && (tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
                               op.hasTag(at::Tag::pointwise) || Listed(kHostScalars, op, argument));
}

}  // namespace

c10::Device CheckDevices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> common;
  const auto join = [&](c10::Device device) {
    TORCH_CHECK(!common || *common == device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *common, " and ", device, "!");
    common = device;
  };
  const auto check = [&](const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) join(Resolve(value.toDevice()));
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.is_cpu() || !MayStayOnHost(op, argument, tensor)) join(tensor.device());
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (!arguments[i].isList()) {
      check(argument, arguments[i]);
      continue;
    }
    for (const c10::IValue& item : arguments[i].toListRef()) check(argument, item);
  }
  // Only a generator can have led a call with CPU tensors here.
  TORCH_CHECK(!common || common->is_cuda(),
              "Expected a 'cpu' device type for generator but found 'cuda'");
  return Resolve(common.value_or(c10::kCUDA));
}

}  // namespace devguard::simulator
