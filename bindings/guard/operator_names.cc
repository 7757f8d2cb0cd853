#include "bindings/guard/operator_names.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "bindings/guard/tensors.h"
#include "guard/repair/placement.h"

namespace devguard {
namespace {

using Names = std::initializer_list<absl::string_view>;

constexpr const char* kValueReaders[] = {"item",      "tolist",  "__bool__",
                                         "__float__", "__int__", "__index__"};

bool Among(Names names, absl::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool IsInPlace(absl::string_view name) {
  return absl::EndsWith(name, "__")
             ? absl::StartsWith(name, "__i") && !absl::StartsWith(name, "__in")
             : absl::EndsWith(name, "_");
}

}  // namespace

Hook::Access AccessOf(absl::string_view name) {
  const bool shape_only =
      absl::EndsWith(name, "_like") || absl::StartsWith(name, "new") ||
      absl::EndsWith(name, "_as") ||
      Among({"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_",
             "swapdims_", "as_strided_", "rename_", "resize_", "resize_as_", "set_", "pin_memory",
             "record_stream", "is_pinned"},
            name);
  if (shape_only) return Hook::kNoData;
  if (Among({"numpy", "equal", "allclose", "is_nonzero", "item", "_local_scalar_dense", "apply_",
             "map_", "map2_"},
            name))
    return Hook::kExports;
  return IsInPlace(name) || name == "__setitem__" ? Hook::kWrites : Hook::kReads;
}

bool IsWritten(const Call& call, Call::Position position) {
  if (position.keyword != nullptr)
    return PyUnicode_CompareWithASCIIString(position.keyword, "out") == 0;
  const bool is_method = call.self() != nullptr && IsTensor(call.self());
  const bool writes = call.hook().access == Hook::kWrites ||
                      (call.hook().access == Hook::kExports && IsInPlace(call.hook().name));
  return writes && position.index == (is_method ? Call::Position::kSelf : 0);
}

void DescribeOperator(absl::string_view name, Hook& hook) {
  hook.copies |= Among(
      {"to", "cuda", "cpu", "type", "type_as", "long", "as_tensor", "asarray", "tensor"}, name);
  hook.accepts_any_devices = hook.copies || AcceptsAnyDevices(name);
  if (WritesBeforeRefusing(name)) hook.traces = Hook::kMayLeaveSome;
  hook.takes_host_data |= TakesHostArguments(name);
  hook.access = AccessOf(name);
  hook.fills_result = !absl::StrContains(name, "empty") && name != "new";
  hook.is_constant_factory =
      Among({"zeros", "ones", "full", "empty", "arange", "eye", "linspace", "logspace",
             "tril_indices", "triu_indices", "zeros_like", "ones_like", "full_like"},
            name) ||
      absl::EndsWith(name, "_window");
  hook.random = absl::StartsWith(name, "rand") || absl::StrContains(name, "dropout") ||
                Among({"bernoulli", "multinomial", "normal", "poisson", "binomial", "rrelu",
                       "_standard_gamma", "_sample_dirichlet"},
                      name);
}

bool NeedsNoHook(absl::string_view name) {
  return absl::c_linear_search(kValueReaders, name) ||
         Among({"size", "dim", "stride", "numel", "is_contiguous", "data_ptr", "is_floating_point",
                "is_complex", "element_size", "ndimension", "nelement", "storage_offset"},
               name) ||
         // A view of one tensor can neither mix devices nor make a storage.
         Among({"t", "transpose", "permute", "movedim", "squeeze", "unsqueeze", "expand", "view",
                "unflatten", "unbind", "chunk", "split", "split_with_sizes", "diagonal", "unfold"},
               name);
}

void HookValueReaders() {
  static bool hooked = false;
  if (std::exchange(hooked, true)) return;
  for (const char* name : kValueReaders) {
    if (Hook* hook = HookIfPresent(TensorBaseType().ptr(), name,
                                   [](const Call& call) { return call.Run(); }))
      hook->access = Hook::kExports;
  }
}

}  // namespace devguard
