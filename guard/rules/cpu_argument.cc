#include "guard/rules/cpu_argument.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/base/format.h"
#include "guard/rules/call_hint.h"

namespace devguard {

Explanation ExplainCpuArgument(const CallFault& fault, const CallEvidence& evidence) {
  const std::string found = DeviceName(fault.found);
  const std::string wanted = Quoted(fault.wanted);
  switch (fault.kind) {
    case CallFault::kGenerator:
      return CallHint(evidence,
                      absl::StrFormat("The generator is on %s, but the numbers are wanted on %s.",
                                      found, DeviceName(fault.wanted)),
                      absl::StrCat("Pass device=", wanted, " to torch.Generator()."))
          .KeepDefaultOnCpu()
          .MoveResult(fault.found.is_cpu())
          .SetEarlier("device", wanted, 0)
          .Done();
    case CallFault::kLegacyConstructor:
      // Where torch accepts the device, .to() does nothing. Elsewhere it makes the copy that the
      // call has asked for.
      return CallHint(evidence, "torch.Tensor() and its typed forms can only make CPU tensors.",
                      "torch.tensor() takes a device.")
          .MoveResult(/*applies=*/true, /*safe=*/evidence.calls_torch)
          .Done();
    default:
      return CallHint(evidence,
                      absl::StrCat("Only host memory can be pinned, and this data is already on ",
                                   found, "."),
                      "Keep it on the CPU, or give the DataLoader pin_memory=False.")
          .KeepDefaultOnCpu()
          .DropMethod("pin_memory")
          .SetEarlier("pin_memory", "False", 7)
          .Done();
  }
}

}  // namespace devguard
