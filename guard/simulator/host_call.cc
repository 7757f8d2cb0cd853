#include "guard/simulator/host_call.h"

#include <utility>

#include "guard/abi/locks.h"
#include "guard/simulator/accounts.h"
#include "guard/simulator/captures.h"
#include "guard/simulator/device.h"
#include "guard/simulator/generator.h"
#include "guard/simulator/memory.h"
#include "guard/simulator/recording.h"
#include "guard/simulator/refusals.h"
#include "guard/simulator/sparse.h"

namespace devguard::simulator {
namespace {

// Applies `convert` to a tensor, or to each tensor in a list or, as in collectives, a list of
// lists.
template <typename Convert>
void MapTensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = convert(std::move(value).toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList() ||
             (value.isList() && !value.toListRef().empty() &&
              value.toListRef().front().isTensorList())) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      MapTensors(item, convert);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

std::vector<at::Tensor> TensorsIn(torch::jit::Stack values) {
  std::vector<at::Tensor> tensors;
  for (c10::IValue& value : values)
    MapTensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// The others only make or describe memory, which a capture does at once.
bool LaunchesKernel(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return !name.starts_with("aten::empty") && !op.hasTag(at::Tag::inplace_view) &&
         name != "aten::is_set_to" && name != "aten::_efficientzerotensor";
}

bool TakesGenerator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

bool IsAttentionScores(const at::Tensor& tensor) {
  return tensor.dim() >= 2 &&
         tensor.sizes().slice(tensor.dim() - 2) == c10::IntArrayRef(attention_scores);
}

// A request that the host itself cannot meet is still one that the GPU cannot.
void CheckHostRefusal(std::string_view error, c10::Device device) {
  constexpr std::string_view kWords = "can't allocate memory: you tried to allocate ";
  if (const size_t at = error.find(kWords); at != std::string_view::npos)
    CheckRoom(device.index(), std::strtoull(error.data() + at + kWords.size(), nullptr, 10));
}

// Remembers which device tensors and storages the CPU ones stand for.
class HostCall {
 public:
  explicit HostCall(c10::Device device) : device_(device) {}

  void ToHost(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      value = TwinOf(value.toStorage());
    } else if (value.isGenerator()) {
      value = HostGenerator(value.toGenerator());
    } else if (value.isNone() && TakesGenerator(argument)) {
      value = HostGenerator(DefaultGenerator(device_));
    }
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    MapTensors(value, [&](at::Tensor tensor) {
      if (!tensor.is_cuda()) return tensor;
      // Kernels compare tensors by identity to recognise in-place calls.
      for (Pair& pair : tensors_) {
        if (!pair.device.is_same(tensor)) continue;
        pair.written |= written;
        return pair.host;
      }
      at::Tensor host = HostAlias(tensor);
      tensors_.push_back({std::move(tensor), host, written});
      return host;
    });
  }

  // A kernel may resize its outputs, or point them at other memory, even if it then throws.
  void FollowWrites() {
    for (const auto& [device, host, written] : tensors_) {
      if (!written) continue;
      if (IsSparse(host)) {
        SetParts(device, host, [&](const at::Tensor& part) {
          return Alias(part, FreshMirrorOf(part.storage()));
        });
        continue;
      }
      c10::TensorImpl& impl = *device.unsafeGetTensorImpl();
      c10::Storage storage = FreshMirrorOf(host.storage());
      if (!storage.is_alias_of(device.storage())) impl.set_storage_keep_dtype(std::move(storage));
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset()) {
        impl.set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  void ToDevice(c10::IValue& result) {
    MapTensors(result, [&](const at::Tensor& tensor) {
      for (const Pair& pair : tensors_) {
        if (pair.host.is_same(tensor)) return pair.device;
      }
      return DeviceAlias(tensor);
    });
  }

  // With `as_zeros`, the kernel gets zeros in place of all its operands.
  void SaveFor(Recording& recording, bool as_zeros) {
    for (const auto& [device, host, written] : tensors_) {
      TORCH_CHECK_NOT_IMPLEMENTED(!IsSparse(host),
                                  "devguard's simulated GPU cannot capture sparse operators.");
      if (written || as_zeros) recording.Save(device.storage());
      if (as_zeros)
        std::fill_n(static_cast<char*>(host.storage().mutable_data()), host.storage().nbytes(), 0);
    }
  }

  // These are on the host, and ToDevice() has run.
  void AddTo(Recording& recording, c10::DispatchKey kernel, const c10::OperatorHandle& op,
             torch::jit::Stack arguments, torch::jit::Stack results) {
    std::vector<Recording::Operand> operands;
    for (const auto& [device, host, written] : tensors_)
      operands.push_back({device.storage(), host, written});
    const auto is_operand = [&](const at::Tensor& tensor) {
      return std::ranges::any_of(tensors_,
                                 [&](const Pair& pair) { return pair.host.is_same(tensor); });
    };
    // A kernel is launched with the value of a CPU tensor.
    for (c10::IValue& argument : arguments) {
      MapTensors(argument, [&](const at::Tensor& tensor) {
        return is_operand(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()
                   ? tensor
                   : tensor.clone();
      });
    }
    const std::vector<at::Tensor> outputs = TensorsIn(std::move(results));
    for (const at::Tensor& output : outputs) {
      if (!is_operand(output)) operands.push_back({MirrorOf(output.storage()), output, true});
    }
    recording.Add(
        [kernel, op, arguments, outputs] {
          const auto guard = BelowAutograd();
          torch::jit::Stack stack = arguments;
          op.redispatchBoxed(c10::DispatchKeySet(kernel), &stack);
          const std::vector<at::Tensor> fresh = TensorsIn(stack);
          for (size_t i = 0; i < outputs.size(); ++i) outputs[i].copy_(fresh.at(i));
        },
        operands);
  }

 private:
  struct Pair {
    at::Tensor device;
    at::Tensor host;
    bool written;
  };

  at::Tensor HostAlias(const at::Tensor& tensor) {
    if (!IsSparse(tensor)) return Alias(tensor, TwinOf(tensor.storage()));
    return SparseLike(tensor, c10::kCPU, [&](const at::Tensor& part) { return HostAlias(part); });
  }

  at::Tensor DeviceAlias(const at::Tensor& tensor) {
    if (IsSparse(tensor))
      return SparseLike(tensor, device_, [&](const at::Tensor& part) { return DeviceAlias(part); });
    TORCH_CHECK_NOT_IMPLEMENTED(
        tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
        "devguard's simulated GPU holds only dense and sparse tensors");
    return Alias(tensor, MirrorOf(tensor.storage(), !IsAttentionScores(tensor)));
  }

  c10::Storage TwinOf(const c10::Storage& storage) {
    TORCH_CHECK(storage.device().is_cuda(), "Attempted to set the storage of a tensor on device \"",
                device_, "\" to a storage on different device \"", storage.device(), "\".");
    return storages_.emplace_back(storage, Twin(storage)).second;
  }

  c10::Storage MirrorOf(const c10::Storage& twin, bool is_counted = true) {
    for (const auto& [device, host] : storages_) {
      if (host.unsafeGetStorageImpl() == twin.unsafeGetStorageImpl()) return device;
    }
    return storages_.emplace_back(Mirror(twin, device_, is_counted), twin).first;
  }

  c10::Storage FreshMirrorOf(const c10::Storage& twin) {
    c10::Storage storage = MirrorOf(twin);
    Refresh(storage, twin);
    return storage;
  }

  c10::Device device_;
  c10::SmallVector<Pair, 4> tensors_;
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 4> storages_;
};

// A stream runs one kernel at a time, so two threads' updates of one tensor both arrive. Other
// operators may need the GIL or wait for another process, and must not hold the rest up.
std::unique_lock<std::recursive_mutex> TakeTurn(const c10::FunctionSchema& schema) {
  static auto* const mutex = new Turn<std::recursive_mutex>;
  if (!schema.is_mutable() || !schema.name().starts_with("aten::")) return {};
  return std::unique_lock<std::recursive_mutex>(*mutex);
}

}  // namespace

void RunHostKernel(c10::DispatchKey kernel, const c10::OperatorHandle& op,
                   torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const size_t first = stack->size() - arguments.size();
  const c10::Device device = CheckDevices(op, torch::jit::last(*stack, arguments.size()));
  HostCall call(device);
  for (size_t i = 0; i < arguments.size(); ++i) call.ToHost(arguments[i], (*stack)[first + i]);
  const auto run = [&] {
    try {
      const auto turn = TakeTurn(op.schema());
      const auto guard = BelowAutograd();
      op.redispatchBoxed(c10::DispatchKeySet(kernel), stack);
    } catch (const c10::Error& error) {
      call.FollowWrites();
      CheckHostRefusal(error.what_without_backtrace(), device);
      throw;
    } catch (...) {
      call.FollowWrites();
      throw;
    }
    call.FollowWrites();
  };
  const auto top = [&] {
    return torch::jit::Stack(stack->begin() + static_cast<ptrdiff_t>(first), stack->end());
  };
  const auto to_device = [&] {
    for (size_t i = first; i < stack->size(); ++i) call.ToDevice((*stack)[i]);
  };
  const auto recording =
      open_captures > 0 && LaunchesKernel(op) ? RecordingOfNewWork(device) : nullptr;
  if (!recording) return run(), to_device();

  const auto guard = BelowAutograd();
  const torch::jit::Stack given = top();
  for (const c10::IValue& argument : given) {
    if (argument.isGenerator()) recording->Save(argument.toGenerator());
  }
  call.SaveFor(*recording, /*as_zeros=*/false);
  try {
    run();
  } catch (const c10::Error&) {
    // A real capture reads no value, so an input may still hold garbage, such as a bad index.
    call.SaveFor(*recording, /*as_zeros=*/true);
    stack->resize(first);
    stack->insert(stack->end(), given.begin(), given.end());
    run();
  }
  const torch::jit::Stack results = top();
  to_device();
  call.AddTo(*recording, kernel, op, given, results);
}

}  // namespace devguard::simulator
