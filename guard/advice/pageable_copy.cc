// pageable-copy: a large copy uses host memory that is not pinned.
#include "guard/advice/advice_rule.h"

namespace devguard {
namespace {

constexpr int64_t kLargeCopyBytes = 1'000'000;

void CountPageableCopy(const SeenTensorCopy& copy, const Counter& counter) {
  if (copy.event.bytes >= kLargeCopyBytes && !copy.is_pinned()) counter.Add(Rule::kPageableCopy);
}

std::optional<Remedy> CurePageable(const Habit& habit) {
  // Pinned memory is scarce, and only the program knows how long it keeps the result.
  if (habit.costs.of(TransferKind::kDeviceToHost).count > 0) {
    return Remedy{
        "Large downloads into pageable memory are several times slower than into pinned memory.\n"
        "If the data need not last, copy_() it into one buffer made with pin_memory=True."};
  }
  const std::string slow = "Large uploads from pageable memory are slow, and make the host wait.";
  const auto& call = habit.evidence.call;
  if (!call || !call->receiver || (call->function != "to" && call->function != "cuda"))
    return Remedy{slow};
  if (const auto& loader = habit.evidence.upload.loader) {
    return Remedy{slow + "\nHave the loader pin them.",
                  {SetKeyword(*loader, "pin_memory", "True")}};
  }
  std::string move = call->Spell("non_blocking", "True");
  move.insert(call->callee.end - call->callee.begin - call->function.size(), "pin_memory().");
  return Remedy{slow + "\nPinning is a copy too, so it gains most where the data is made.",
                {Rewrite(call->excerpt, call->whole, move)}};
}

}  // namespace

constexpr AdviceRule advice_rules::kPageableCopy = {
    .on_tensor_copy = CountPageableCopy,
    .explain = CurePageable,
};

}  // namespace devguard
