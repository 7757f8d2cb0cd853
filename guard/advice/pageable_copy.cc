// pageable-copy: a large copy uses host memory that is not pinned.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/advice/advice_rule.h"

namespace devguard {
namespace {

constexpr int64_t kLargeCopyBytes = 1'000'000;

void CountPageableCopy(const SeenTensorCopy& copy, const Counter& counter) {
  if (copy.event.bytes >= kLargeCopyBytes && !copy.is_pinned()) counter.Add(Rule::kPageableCopy);
}

Remedy CurePageable(const Advice& advice, const CopyEvidence& evidence,
                    const std::string& /*cause*/) {
  const auto& call = evidence.call;
  if (advice.downloads) {
    return {
        "Large downloads into pageable memory are several times slower than into pinned memory.",
        absl::StrFormat("torch.empty_like(%1$s, device=\"cpu\", pin_memory=True).copy_(%1$s)",
                        call && call->receiver ? call->excerpt.Receiver(*call->receiver) : "x")};
  }
  const std::string slow = "Large uploads from pageable memory are slow, and make the host wait.";
  if (const auto& loader = evidence.loader) {
    return Rewritten(slow + "\nHave the loader pin them, and pass non_blocking=True here.",
                     loader->excerpt, loader->whole, loader->Spell("pin_memory", "True"));
  }
  if (!call || !call->receiver || call->function == "copy_")
    return {slow, "x.pin_memory().to(device, non_blocking=True)"};
  std::string move = call->Spell("non_blocking", "True");
  move.insert(call->callee.end - call->callee.begin - call->function.size(), "pin_memory().");
  return Rewritten(slow + "\nPinning is a copy too, so it gains most where the data is made.",
                   call->excerpt, call->whole, move);
}

}  // namespace

constexpr AdviceRule advice_rules::kPageableCopy = {
    .on_tensor_copy = CountPageableCopy,
    .explain = CurePageable,
};

}  // namespace devguard
