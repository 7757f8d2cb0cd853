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
                      "device = torch.device(\"cuda\")")
          .ReplaceLiteral(wanted)
          .Done();
    case CallFault::kCheckpoint:
      return CallHint(evidence,
                      absl::StrCat("The checkpoint asks for ", found,
                                   ", which this process does not have."),
                      absl::StrCat("torch.load(file, map_location=", wanted, ")"))
          .SetEarlier("map_location", wanted, 1)
          .Done();
    case CallFault::kMetaWeights:
      return CallHint(evidence,
                      "The weights are still on meta. Loading copies nothing into them unless it "
                      "assigns.",
                      "model.load_state_dict(state, assign=True)")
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
             "DataLoader(dataset, multiprocessing_context=\"spawn\")")
      .DropMethod("to")
      .DropMethod("cuda")
      .Done();
}

}  // namespace devguard
