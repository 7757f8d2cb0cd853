#include "guard/torch/repair.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "guard/torch/inspect.h"

namespace devguard {
namespace {

// Above autocast, autograd and functorch, and without a fallback of torch's own.
constexpr c10::DispatchKey kRepairKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local Planner* current_planner = nullptr;

// The arguments that have a device, of the call on top of a stack.
class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, torch::jit::Stack& stack)
      : stack_(stack), first_(stack.size() - schema.arguments().size()) {
    for (size_t i = first_; i < stack.size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i - first_];
      if (!stack[i].isList()) {
        Add(argument, i, -1, stack[i]);
        continue;
      }
      int element = 0;
      for (const c10::IValue& item : stack[i].toListRef()) Add(argument, i, element++, item);
    }
  }

  Operand* operands() { return operands_.data(); }
  size_t size() const { return operands_.size(); }

  // The copies are differentiable, so gradients flow back to the originals.
  void MoveIn() {
    for (size_t i = 0; i < size(); ++i) {
      if (!operands_[i].moves()) continue;
      Slot& slot = slots_[i];
      if (operands_[i].kind == Operand::kDevice) {
        stack_[slot.position] = ToTorch(operands_[i].destination);
        continue;
      }
      slot.moved = EarlierCopy(i);
      if (!slot.moved.defined()) slot.moved = slot.original.to(ToTorch(operands_[i].destination));
      c10::IValue& value = stack_[slot.position];
      if (operands_[i].element < 0) {
        value = slot.moved;
        continue;
      }
      // The list may be the caller's own.
      if (value.use_count() > 1) value = value.toList().copy();
      value.toList().set(operands_[i].element, slot.moved);
    }
  }

  // Returns whether the operator ran. If not, it threw, and the planner wants it repaired.
  bool Try(const c10::OperatorHandle& op, Planner& planner) {
    const torch::jit::Stack saved(stack_.begin() + static_cast<ptrdiff_t>(first_), stack_.end());
    try {
      op.callBoxed(stack_);
      return true;
    } catch (const c10::Error& error) {
      if (!planner.RepairAfter(error.what_without_backtrace())) throw;
    }
    stack_.resize(first_);
    stack_.insert(stack_.end(), saved.begin(), saved.end());
    return false;
  }

  void MoveResults(Device device) {
    for (size_t i = first_; i < stack_.size(); ++i) {
      const auto is_argument = [&](const Slot& slot) {
        return slot.original.is_same(stack_[i].toTensor());
      };
      if (!stack_[i].isTensor() || std::any_of(slots_.begin(), slots_.end(), is_argument)) continue;
      stack_[i] = stack_[i].toTensor().to(ToTorch(device));
    }
  }

  // Copies into the originals, so that their aliases see the writes, and returns those.
  void WriteBack() {
    for (size_t i = 0; i < size(); ++i) {
      const Slot& slot = slots_[i];
      if (!slot.moved.defined() || !operands_[i].written) continue;
      // Autograd does not hear of the writes that a schema hides, and must not hear of this copy.
      std::optional<at::AutoDispatchBelowADInplaceOrView> unseen;
      if (!slot.declared_write) unseen.emplace();
      if (slot.original.sizes() != slot.moved.sizes()) slot.original.resize_(slot.moved.sizes());
      slot.original.copy_(slot.moved);
      for (size_t result = first_; result < stack_.size(); ++result) {
        c10::IValue& value = stack_[result];
        if (value.isTensor() && value.toTensor().is_same(slot.moved)) value = slot.original;
      }
    }
  }

 private:
  struct Slot {
    size_t position;
    bool declared_write;
    at::Tensor original;
    at::Tensor moved;
  };

  void Add(const c10::Argument& argument, size_t position, int element, const c10::IValue& value) {
    // A factory that is given no device uses the CPU.
    const bool is_device =
        value.isDevice() || (value.isNone() && argument.name() == "device" && !has_tensors_);
    if (is_device || value.isGenerator()) {
      Operand& operand = operands_.emplace_back();
      operand.argument = argument.name().c_str();
      operand.kind = is_device ? Operand::kDevice : Operand::kGenerator;
      if (!value.isNone())
        operand.tensor.place.device =
            FromTorch(is_device ? value.toDevice() : value.toGenerator().device());
      slots_.push_back({position, false, {}, {}});
    }
    if (!value.isTensor()) return;
    has_tensors_ = true;
    const at::Tensor& tensor = value.toTensor();
    // A wrapped Python number has no device, and would promote differently as a real tensor.
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    operands_.push_back(
        {FactsOf(*tensor.unsafeGetTensorImpl()), argument.name().c_str(), element, written});
    slots_.push_back({position, written, tensor, {}});
  }

  // A tensor that is passed twice stays one tensor.
  at::Tensor EarlierCopy(size_t index) const {
    for (size_t i = 0; i < index; ++i) {
      if (slots_[i].original.is_same(slots_[index].original) &&
          operands_[i].destination == operands_[index].destination) {
        return slots_[i].moved;
      }
    }
    return {};
  }

  torch::jit::Stack& stack_;
  size_t first_;
  bool has_tensors_ = false;
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<Slot, 4> slots_;
};

bool IsView(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.arguments().empty() ? nullptr : schema.arguments().front().alias_info();
  return alias != nullptr && !alias->isWrite();
}

void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Planner* planner = Intercept(nullptr);
  const auto resume = c10::make_scope_exit([planner] { Intercept(planner); });
  if (planner == nullptr) return op.callBoxed(stack);

  const c10::FunctionSchema& schema = op.schema();
  Arguments arguments(schema, *stack);
  OperatorCall call{schema.name().c_str(), arguments.operands(), arguments.size(), IsView(schema)};
  const Planner::Verdict verdict = planner->Plan(call);
  if (verdict == Planner::kAbort) throw std::runtime_error("devguard stopped the operator");
  if (verdict == Planner::kRun) return op.callBoxed(stack);
  if (verdict == Planner::kTry && arguments.Try(op, *planner)) return;
  arguments.MoveIn();
  op.callBoxed(stack);
  arguments.WriteBack();
  if (call.move_results) arguments.MoveResults(call.result_device);
}

}  // namespace

void RegisterRepairFallback() {
  // Never deregistered: operators may run on other threads while the process exits.
  [[maybe_unused]] static const auto* const registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
          kRepairKey, c10::KernelFunction::makeFromBoxedFunction<&Fallback>(), "devguard"));
}

Planner* Intercept(Planner* planner) {
  c10::impl::tls_set_dispatch_key_included(kRepairKey, planner != nullptr);
  return std::exchange(current_planner, planner);
}

}  // namespace devguard
