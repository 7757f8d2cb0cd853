#include "guard/torch/schemas.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <string_view>

namespace devguard {
namespace {

constexpr size_t kPrefixBytes = 6;  // Of both "aten::" and "c10d::".

// Keyed by the address of the schema's name, which is one for each overload. It has room for four
// times the operators that there are.
std::array<std::atomic<const DataUse*>, 16384> known_uses;

bool HoldsTensors(const c10::Type& type) {
  return type.kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type.containedTypes(),
                             [](const auto& inner) { return HoldsTensors(*inner); });
}

bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// These have kernels, and nothing in their schemas says that they leave the data alone.
bool OnlyHandlesMemory(std::string_view name) {
  return name.starts_with("empty") || name == "record_stream" || name == "is_set_to" ||
         name == "is_pinned" || name == "_efficientzerotensor" || name == "_resize_output_";
}

bool TouchesData(const c10::OperatorHandle& op, std::string_view name) {
  const auto is_viewed = [](const c10::Argument& argument) {
    return argument.alias_info() != nullptr && !IsWritten(argument);
  };
  // copy_ is registered as a composite, but does the work itself.
  return (op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
          op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name == "copy_") &&
         !op.hasTag(at::Tag::inplace_view) && !OnlyHandlesMemory(name) &&
         std::ranges::none_of(op.schema().arguments(), is_viewed);
}

DataUse ReadSchema(const c10::OperatorHandle& op, const char* qualified) {
  const std::string_view name = qualified + kPrefixBytes;
  DataUse use{
      .name = name.data(), .is_copy = name == "copy_", .is_collective = qualified[0] == 'c'};
  use.has_kernel = TouchesData(op, name);
  if (!use.has_kernel) return use;
  use.draws = op.hasTag(at::Tag::nondeterministic_seeded);
  const c10::FunctionSchema& schema = op.schema();
  const auto selects = [](const c10::Argument& argument) {
    return !IsWritten(argument) && (argument.name() == "index" || argument.name() == "indices" ||
                                    argument.name() == "mask");
  };
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (argument.name() == (use.is_collective ? "async_op" : "non_blocking"))
      use.async_position = static_cast<int>(i);
    if (!HoldsTensors(*argument.type())) continue;
    // The schemas of collectives mark no writes. The result comes first, but a broadcast or a
    // reduce only reads it on some ranks.
    const bool is_result =
        use.is_collective && i == 0 && name.ends_with('_') &&
        !(argument.name() == "tensors" && schema.argumentIndexWithName("root_rank"));
    use.arguments.push_back({static_cast<uint32_t>(i), is_result || IsWritten(argument),
                             i == 0 && std::ranges::any_of(schema.arguments(), selects)});
  }
  return use;
}

}  // namespace

[[gnu::hot]] const DataUse* DataUseOf(const at::RecordFunction& call) {
  const char* name = call.name();
  for (size_t slot = reinterpret_cast<uintptr_t>(name) / 8 * 2654435761U;; ++slot) {
    std::atomic<const DataUse*>& entry = known_uses[slot % known_uses.size()];
    const DataUse* known = entry.load(std::memory_order_acquire);
    if (known == nullptr) [[unlikely]] {
      if (std::strncmp(name, "aten::", kPrefixBytes) != 0 &&
          std::strncmp(name, "c10d::", kPrefixBytes) != 0)
        return nullptr;
      const auto full_name = call.operator_name();
      const auto op =
          full_name ? c10::Dispatcher::singleton().findSchema(*full_name) : std::nullopt;
      // TorchScript's own operators have schemas that do not last.
      if (!op || op->schema().name().c_str() != name) return nullptr;
      auto fresh = std::make_unique<DataUse>(ReadSchema(*op, name));
      if (entry.compare_exchange_strong(known, fresh.get())) return fresh.release();
    }
    if (known->name - kPrefixBytes == name) return known;
  }
}

}  // namespace devguard
