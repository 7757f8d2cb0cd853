#include "guard/simulator/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_set>

#include "guard/compat/private_members.h"
#include "guard/simulator/host_call.h"
#include "guard/simulator/kernels.h"

namespace devguard::simulator {
namespace {

using Key = c10::DispatchKey;

// For kernels that never touch data: views, and composites of other operators. They run as they
// are, which spares boxing their arguments.
c10::KernelFunction KernelOf(const c10::OperatorHandle& op, Key key) {
  return compat::EntryOf(op).lookup(c10::DispatchKeySet(key));
}

template <Key kKernel>
void RunSparseOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  RunHostKernel(kKernel, op, stack);
}

void Refuse(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "devguard's simulated GPU cannot run ", op.operator_name(),
                              ": it needs a CUDA kernel, or a nested or quantized tensor. "
                              "Run this on a real GPU.");
}

class Function final : public c10::OperatorKernel {
 public:
  explicit Function(c10::BoxedKernel::BoxedKernelFunction* run) : run_(run) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    run_(op, stack);
  }

 private:
  c10::BoxedKernel::BoxedKernelFunction* run_;
};

// torch warns when a kernel is replaced.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void Register(const c10::OperatorName& name, Key key, c10::KernelFunction kernel) {
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      name, key, std::move(kernel), std::nullopt, nullptr, "devguard's simulated GPU"));
}

c10::KernelFunction Boxed(c10::BoxedKernel::BoxedKernelFunction* run) {
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Function>(run));
}

template <Key kGpu, Key kHost>
void AdoptSparse(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  // A real GPU has no kernel for it, and the CPU's crashes on operands that need no gradient.
  if (name.name == "aten::_sparse_mm_reduce_impl") return;
  if (op.hasKernelForDispatchKey(kHost)) {
    // These copy part by part, between any devices.
    const bool copies = name.name == "aten::copy_" || name.name == "aten::copy_sparse_to_sparse_";
    Register(name, kGpu, copies ? KernelOf(op, kHost) : Boxed(RunSparseOnHost<kHost>));
  } else if (op.hasKernelForDispatchKey(kGpu)) {
    Register(name, kGpu, Boxed(Refuse));
  }
}

void Adopt(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  AdoptSparse<Key::SparseCUDA, Key::SparseCPU>(op);
  AdoptSparse<Key::SparseCsrCUDA, Key::SparseCsrCPU>(op);
  for (const Key key : {Key::NestedTensorCUDA, Key::QuantizedCUDA}) {
    if (op.hasKernelForDispatchKey(key)) Register(name, key, Boxed(Refuse));
  }
  for (const OwnKernel& kernel : OwnKernels()) {
    if (name.name != kernel.name || name.overload_name != kernel.overload) continue;
    Register(name, Key::CUDA, Boxed(kernel.run));
    if (kernel.composite) Register(name, Key::AutogradCUDA, Boxed(kernel.run));
    return;
  }
  if (op.hasKernelForDispatchKey(Key::CPU)) {
    const auto& arguments = op.schema().arguments();
    const c10::AliasInfo* alias = arguments.empty() ? nullptr : arguments.front().alias_info();
    Register(name, Key::CUDA,
             alias != nullptr && !alias->isWrite() ? KernelOf(op, Key::CPU) : Boxed(RunOnHost));
  } else if (op.hasKernelForDispatchKey(Key::CUDA)) {
    const bool implicit = op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd);
    const bool composite = implicit || op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
                           op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional);
    Register(name, Key::CUDA, composite ? KernelOf(op, Key::CPU) : Boxed(Refuse));
    if (implicit) Register(name, Key::AutogradCUDA, KernelOf(op, Key::CPU));
  }
}

}  // namespace

void AdoptOperators() {
  static auto* const seen = new std::unordered_set<c10::OperatorName>;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && seen->insert(name).second) Adopt(*op);
  }
}

}  // namespace devguard::simulator
