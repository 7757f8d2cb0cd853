#include "guard/rules/moved_leaf.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "guard/base/paths.h"

namespace devguard {

Explanation ExplainMovedLeaf(LeafSymptom symptom, const Site& access, const CopyEvidence& copy) {
  constexpr const char* kSymptoms[] = {"%s reads its .grad, which stays None.",
                                       "The backward pass at %s sends its gradient to an original "
                                       "that nothing holds, so it never trains.",
                                       "The optimizer has changed the original since, but the "
                                       "backward pass at %s still uses this stale copy.",
                                       "The optimizer at %s cannot train it."};
  Explanation explanation;
  if (copy.statement) explanation.source = copy.statement->text;
  explanation.message =
      absl::StrCat("Moving a tensor that requires grad makes a copy that is no leaf.\n",
                   absl::StrReplaceAll(kSymptoms[static_cast<int>(symptom)],
                                       {{"%s", FileAndLine(access.file, access.line)}}));
  const auto& call = copy.call;
  if (!call || !call->receiver) {
    absl::StrAppend(&explanation.message,
                    "\nMove the data first, and make it require grad afterwards.");
    return explanation;
  }
  const Excerpt& line = call->excerpt;
  const std::string move =
      line.Text({call->callee.end - call->function.size() - 1, call->whole.end});
  const auto& maker = copy.receiver_call;
  if (maker && maker->function == "Parameter" && !maker->arguments.empty()) {
    const Piece& data = maker->arguments.front();
    explanation.hint = line.With(
        call->whole, absl::StrCat(line.Text({maker->whole.begin, data.begin}), line.Receiver(data),
                                  move, line.Text({data.end, maker->whole.end})));
  } else if (copy.rebound) {
    explanation.hint =
        absl::StrFormat("%1$s.data = %1$s.data%2$s", line.Text(*call->receiver), move);
  } else {
    explanation.hint =
        line.With(call->whole, line.Text(call->whole) + ".detach().requires_grad_()");
  }
  explanation.edit = line.Replace();
  return explanation;
}

}  // namespace devguard
