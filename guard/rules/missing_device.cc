#include "guard/rules/missing_device.h"

#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/rules/call_hint.h"

namespace devguard {

Explanation ExplainMissingDevice(const CallFault& fault, const CallEvidence& evidence) {
  const std::string found = DeviceName(fault.found);
  const std::string wanted = Quoted(fault.wanted);
  switch (fault.kind) {
    case CallFault::kOrdinal:
      return CallHint(evidence, absl::StrCat("This process has no ", found, "."),
                      "Ask for " + wanted + " instead.")
          .ReplaceLiteral(wanted)
          .Done();
    case CallFault::kCheckpoint:
      return CallHint(evidence,
                      absl::StrCat("The checkpoint asks for ", found,
                                   ", which this process does not have."),
                      absl::StrCat("Pass map_location=", wanted, " to torch.load()."))
          .SetEarlier("map_location", wanted, 1)
          .Done();
    case CallFault::kMetaWeights:
      return CallHint(evidence,
                      "The weights are still on meta. Loading copies nothing into them unless it "
                      "assigns.",
                      "Pass assign=True to load_state_dict().")
          .SetEarlier("assign", "True", 2)
          .Done();
    default:
      break;
  }
  return CallHint(
             evidence,
             "This worker was forked after CUDA had started, so it cannot use the GPU.\n"
             "Keep the data on the CPU here and move each batch in the training loop, or spawn the "
             "workers.",
             "A DataLoader spawns them with multiprocessing_context=\"spawn\".")
      .DropMethod("to")
      .DropMethod("cuda")
      .Done();
}

}  // namespace devguard
