#include "guard/torch/repair.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <cstdio>
#include <string>
#include <unordered_set>
#include <utility>

#include "guard/compat/torch_versions.h"
#include "guard/torch/inspect.h"
#include "guard/torch/saved_copies.h"
#include "guard/torch/ties.h"
#include "guard/torch/watchers.h"

namespace devguard {
namespace {

// Above autocast, autograd and functorch, and without a fallback of torch's own.
constexpr c10::DispatchKey kRepairKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local Planner* current_planner = nullptr;

bool IsView(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.arguments().empty() ? nullptr : schema.arguments().front().alias_info();
  return alias != nullptr && !alias->isWrite();
}

bool ReturnsTensors(const c10::FunctionSchema& schema) {
  return std::any_of(schema.returns().begin(), schema.returns().end(), [](const auto& result) {
    const auto list = result.type()->template cast<c10::ListType>();
    return (list ? list->getElementType() : result.type())->kind() == c10::TypeKind::TensorType;
  });
}

// A tensor that vmap or grad has only captured gets a copy that is captured too, as it would be had
// the program moved it beforehand.
c10::impl::ExcludeDispatchKeyGuard OutsideTransforms(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kTransforms({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                             c10::DispatchKey::FuncTorchDynamicLayerBackMode});
  const bool captured = !tensor.key_set().has_any(
      c10::functorch_transforms_ks | c10::DispatchKeySet(c10::DispatchKey::Functionalize));
  return {captured ? kTransforms : c10::DispatchKeySet()};
}

// The wrappers of vmap have no memory of their own.
at::Tensor Unbatched(const at::Tensor& tensor) {
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched != nullptr ? Unbatched(batched->value()) : tensor;
}

// Whether the result may have the memory of `copy`, which is no wrapper.
bool MayAlias(const at::Tensor& result, const at::Tensor& copy) {
  if (!result.defined()) return false;
  const at::Tensor inner = Unbatched(result);
  // The header that opens grad's wrappers needs files that torch does not ship.
  if (inner.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) return Users(copy.storage()) > 1;
  return PlaceOf(*inner.unsafeGetTensorImpl()).storage == copy.storage().unsafeGetStorageImpl();
}

// Sets an argument, or one element of a list that may be the caller's own.
void Replace(c10::IValue& value, int element, const at::Tensor& tensor) {
  if (element < 0) {
    value = tensor;
    return;
  }
  if (value.use_count() > 1) value = value.toList().copy();
  value.toList().set(element, tensor);
}

// The call on top of a stack. Its operands are the arguments that have a device.
class StackCall final : public OperatorCall {
 public:
  StackCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {
    const c10::FunctionSchema& schema = op.schema();
    for (size_t i = first_; i < stack.size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i - first_];
      if (stack[i].isBool() &&
          (argument.name() == "training" || argument.name() == "use_input_stats"))
        training = stack[i].toBool();
      if (!stack[i].isList()) {
        Add(argument, i, -1, stack[i]);
        continue;
      }
      int element = 0;
      for (const c10::IValue& item : stack[i].toListRef()) Add(argument, i, element++, item);
    }
    name = schema.name().c_str();
    operands = operands_.data();
    count = operands_.size();
    watchers = CurrentWatchers();
    is_view = IsView(schema);
    is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    returns_tensors = ReturnsTensors(schema);
    random = op.hasTag(at::Tag::nondeterministic_seeded);
  }

  bool RefusesRehearsal(ErrorText* error) noexcept override {
    try {
      const Unwatched unwatched;
      const c10::NoGradGuard no_grad;
      torch::jit::Stack arguments = Arguments();
      for (size_t i = 0; i < count; ++i) {
        if (!operands_[i].written) continue;
        Replace(arguments[slots_[i].position - first_], operands_[i].element,
                slots_[i].original.clone());
      }
      op_.callBoxed(arguments);
    } catch (const c10::OutOfMemoryError&) {
      return false;
    } catch (const c10::Error& failure) {
      std::snprintf(error->text, sizeof(error->text), "%s", failure.what_without_backtrace());
      return true;
    } catch (const std::exception&) {
      return false;  // Any other failure will happen again in the real call.
    }
    return false;
  }

  // Returns whether the operator ran. If not, it threw, and the planner wants it repaired.
  bool Try(Planner& planner) {
    const torch::jit::Stack saved = Arguments();
    try {
      op_.callBoxed(stack_);
      return true;
    } catch (const c10::Error& error) {
      if (!planner.RepairAfter(error.what_without_backtrace())) throw;
    }
    stack_.resize(first_);
    stack_.insert(stack_.end(), saved.begin(), saved.end());
    return false;
  }

  void RunMoved() {
    MoveIn();
    try {
      op_.callBoxed(stack_);
    } catch (const c10::Error&) {
      throw;
    } catch (const std::exception&) {
      // A saved-tensor hook can raise once the kernel has run. Checkpointing stops early that way.
      const Unwatched unwatched;
      stack_.resize(first_);
      WriteBack(/*only_hidden=*/true);
      throw;
    }
    TieCopies();
    WriteBack(/*only_hidden=*/false);
    if (move_results || copy_results) PlaceResults();
  }

 private:
  struct Slot {
    size_t position;
    bool declared_write;
    at::Tensor original;
    at::Tensor moved;
  };

  torch::jit::Stack Arguments() const {
    return {stack_.begin() + static_cast<ptrdiff_t>(first_), stack_.end()};
  }

  // The copies are differentiable, so gradients flow back to the originals.
  void MoveIn() {
    for (size_t i = 0; i < count; ++i) {
      if (!operands_[i].moves()) continue;
      Slot& slot = slots_[i];
      if (operands_[i].kind == Operand::kDevice) {
        stack_[slot.position] = ToTorch(operands_[i].destination);
        continue;
      }
      const auto outside = OutsideTransforms(slot.original);
      slot.moved = EarlierCopy(i);
      if (!slot.moved.defined()) slot.moved = slot.original.to(ToTorch(operands_[i].destination));
      Replace(stack_[slot.position], operands_[i].element, slot.moved);
    }
  }

  // A result that is a view of a copy, as with meshgrid, was meant to be one of the original.
  // A copy that anything else still holds has been saved for the backward pass.
  void TieCopies() const {
    for (size_t i = 0; i < count; ++i) {
      const Slot& slot = slots_[i];
      if (!slot.moved.defined() || operands_[i].written) continue;
      const at::Tensor& copy = slot.moved;
      const bool has_memory = PlaceOf(*Unbatched(copy).unsafeGetTensorImpl()).storage != nullptr;
      const auto is_alias = [&](const c10::IValue& value) {
        if (!value.isTensor()) return false;
        const at::Tensor& result = value.toTensor();
        if (has_memory) return MayAlias(result, Unbatched(copy));
        return result.defined() && result.is_view() && result._base().is_same(copy);
      };
      const auto holds_alias = [&](const c10::IValue& value) {
        if (!value.isList()) return is_alias(value);
        return std::any_of(value.toListRef().begin(), value.toListRef().end(), is_alias);
      };
      if (std::any_of(stack_.begin() + static_cast<ptrdiff_t>(first_), stack_.end(), holds_alias)) {
        TORCH_CHECK(has_memory, "a view of a copy would not follow the input of torch.func.grad");
        Tie(Unbatched(slot.original), Unbatched(copy));
      } else if (has_memory) {
        FollowOriginal(slot.original, copy);
      }
    }
  }

  void PlaceResults() {
    for (size_t i = first_; i < stack_.size(); ++i) {
      if (!stack_[i].isTensor()) continue;
      const at::Tensor result = stack_[i].toTensor();
      const bool is_argument = std::any_of(slots_.begin(), slots_.end(), [&](const Slot& slot) {
        return slot.original.is_same(result);
      });
      if (is_argument && copy_results) stack_[i] = result.clone();
      if (!is_argument && move_results) stack_[i] = result.to(ToTorch(result_device));
    }
  }

  // Copies into the originals, so that their aliases see the writes, and returns those.
  void WriteBack(bool only_hidden) {
    for (size_t i = 0; i < count; ++i) {
      const Slot& slot = slots_[i];
      if (!slot.moved.defined() || !operands_[i].written || (only_hidden && slot.declared_write))
        continue;
      const auto outside = OutsideTransforms(slot.original);
      // Autograd does not record writes that the schema leaves out, such as batch norm's
      // statistics, so it must not record this copy either.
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
    operands_.push_back({FactsOf(*tensor.unsafeGetTensorImpl()), argument.name().c_str(), element,
                         written, argument.is_out()});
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

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  size_t first_;
  bool has_tensors_ = false;
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<Slot, 4> slots_;
};

void Fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Planner* planner = Intercept(nullptr);
  const auto resume = c10::make_scope_exit([planner] { Intercept(planner); });
  if (planner == nullptr) return op.callBoxed(stack);

  StackCall call(op, *stack);
  switch (planner->Plan(call)) {
    case Planner::kAbort:
      throw std::runtime_error("devguard stopped the operator");
    case Planner::kRun:
      return op.callBoxed(stack);
    case Planner::kDescend:
      Intercept(planner);
      return op.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRepairKey), stack);
    case Planner::kTry:
      if (call.Try(*planner)) return;
      [[fallthrough]];
    case Planner::kMove:
      call.RunMoved();
  }
}

}  // namespace

void RegisterRepairFallback() {
  // Never deregistered: operators may run on other threads while the process exits.
  [[maybe_unused]] static const auto* const registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
          kRepairKey, c10::KernelFunction::makeFromBoxedFunction<&Fallback>(), "devguard"));
  // The fallback then sees the operators that these call.
  static auto* const bypasses = new std::vector<c10::RegistrationHandleRAII>;
  for (const char* name : compat::MisboxedOperators()) {
    bypasses->push_back(c10::Dispatcher::singleton().registerImpl(
        {name, "out"}, kRepairKey, c10::KernelFunction::makeFallthrough(), std::nullopt, nullptr,
        "devguard"));
  }
}

bool IsRandomOperator(const char* name) {
  static const auto* const random = [] {
    auto* names = new std::unordered_set<std::string>;
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& known : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(known);
      if (op && op->hasTag(at::Tag::nondeterministic_seeded)) names->insert(known.name);
    }
    return names;
  }();
  return random->contains(std::string("aten::") + name);
}

Planner* Intercept(Planner* planner) {
  c10::impl::tls_set_dispatch_key_included(kRepairKey, planner != nullptr);
  return std::exchange(current_planner, planner);
}

void RunIntercepted(Planner* planner, void (*work)(void* data), void* data) {
  const bool was_excluded = c10::impl::tls_is_dispatch_key_excluded(kRepairKey);
  c10::impl::tls_set_dispatch_key_excluded(kRepairKey, false);
  const auto restore = c10::make_scope_exit([was_excluded, outer = Intercept(planner)] {
    Intercept(outer);
    c10::impl::tls_set_dispatch_key_excluded(kRepairKey, was_excluded);
  });
  work(data);
}

}  // namespace devguard
