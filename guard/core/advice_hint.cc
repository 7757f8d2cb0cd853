// Words the advice rules, and rewrites the user's line where the evidence allows it.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/core/hints.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

struct Remedy {
  std::string message;
  std::string hint;
  std::optional<Edit> edit;
};

Remedy Rewritten(std::string message, const Excerpt& excerpt, const Piece& piece,
                 const std::string& text, absl::string_view remark = "") {
  return {std::move(message), absl::StrCat(excerpt.With(piece, text), remark), excerpt.Replace()};
}

Remedy CureSync(const Advice& advice, const CopyEvidence& evidence) {
  const std::string waits = "The host waits here for all queued GPU work, on every step.";
  Remedy general{waits + "\nKeep the value on the GPU, or read it less often.",
                 "if step % 100 == 0: print(loss.item())"};
  if (!evidence.statement) return general;
  const Excerpt& line = *evidence.statement;
  const std::string tensor = line.Receiver(evidence.tensor);
  const std::string other = line.Receiver(evidence.other);
  switch (evidence.use) {
    case Use::kSummed:
      return Rewritten(waits + "\nAdd up on the GPU, and read the total once, after the loop.",
                       line, evidence.whole, tensor + ".detach()");
    case Use::kCollected:
      return Rewritten(waits + "\nCollect the tensors, and read them all at once.", line,
                       evidence.whole, tensor + ".detach().clone()",
                       absl::StrFormat("  # after the loop: torch.stack(%s).tolist()", other));
    case Use::kMaskedSum:
      if (!advice.mask || advice.partial_mask) break;
      return Rewritten(
          "A boolean mask makes the host wait while the GPU counts the hits.", line, evidence.whole,
          absl::StrFormat("torch.where(%s, %s, 0)", line.Text(evidence.other), tensor));
    case Use::kElement:
      if (!evidence.loop) break;
      return {"Each element is fetched from the GPU on its own. Fetch them all at once.",
              absl::StrFormat("%1$s = %1$s.cpu()", tensor), evidence.loop->InsertBefore()};
    case Use::kLoopVariable:
      if (!evidence.loop) break;
      return Rewritten("Each element is fetched from the GPU on its own. Fetch them all at once.",
                       *evidence.loop, evidence.iterated,
                       evidence.loop->Receiver(evidence.iterated) + ".cpu()");
    case Use::kStatement:
      if (advice.downloads) break;
      return {waits + "\ntorch keeps its own work in order, so only a timer needs this.",
              "pass  # was: " + line.Text(evidence.whole), line.Replace()};
    case Use::kCondition:
      return {waits + "\nChoose on the GPU, or test less often.",
              absl::StrFormat("torch.where(%s, if_true, if_false)", line.Text(evidence.whole))};
    default:
      break;
  }
  if (advice.mask && (evidence.use == Use::kMaskedSum || evidence.use == Use::kMasked)) {
    return {
        "Selecting makes the host wait while the GPU counts the hits. Keep the shape fixed "
        "instead.",
        absl::StrFormat("torch.where(%s%s, %s, 0)", other, advice.partial_mask ? "[..., None]" : "",
                        tensor)};
  }
  if (evidence.call && evidence.call->function == "nonzero") {
    return {"The host waits while the GPU counts the hits. Give the result a fixed size instead.",
            "torch.nonzero_static(mask, size=most_hits)"};
  }
  const std::string read = line.Text(evidence.whole);
  if (read.empty()) return general;
  return {general.message,
          absl::StrCat("if step % 100 == 0: ",
                       evidence.use == Use::kStatement ? read : "value = " + read)};
}

Remedy CureRepeatedUpload(const CopyEvidence& evidence) {
  const std::string same = "The same bytes are uploaded on every step.";
  if (const auto& assignment = evidence.assignment) {
    const size_t dot = assignment->target.rfind('.');
    return {same + "\nAs a buffer it moves once, with its module.",
            absl::StrFormat("%s.register_buffer(\"%s\", %s, persistent=False)",
                            assignment->target.substr(0, dot), assignment->target.substr(dot + 1),
                            assignment->excerpt.Text(assignment->value)),
            assignment->excerpt.Replace()};
  }
  const auto& call = evidence.call;
  if (!call) return {same, "table = table.to(device)  # once, before the loop"};
  const std::string move = call->excerpt.Text(call->whole);
  if (evidence.rebindable && call->receiver) {
    return {same + "\nKeep the copy. Moving it again then costs nothing.",
            absl::StrCat(call->excerpt.Text(*call->receiver), " = ", move),
            call->excerpt.InsertBefore()};
  }
  const std::string where =
      evidence.loop ? absl::StrCat("before line ", evidence.loop->line) : "outside this function";
  return {same, absl::StrFormat("constant = %s  # once, %s", move, where)};
}

Remedy CureBuiltOnHost(const CopyEvidence& evidence) {
  const std::string message =
      "The tensor is filled on the CPU and then uploaded, on every step. Make it on the GPU.";
  const auto& factory = evidence.cause;
  if (!factory) return {message, "torch.zeros(shape, device=device)"};
  const bool chained = evidence.call && evidence.chained;
  return Rewritten(message, factory->excerpt, chained ? evidence.call->whole : factory->whole,
                   factory->Spell("device", factory->device));
}

Remedy CureWidened(const CopyEvidence& evidence) {
  const std::string message =
      "The data is widened on the CPU, so the upload is larger than it need be. Upload first.";
  const auto& cast = evidence.cause;
  if (!cast || !cast->receiver) return {message, "x.to(device).float()"};
  const Excerpt& line = cast->excerpt;
  const std::string moved = absl::StrCat(line.Receiver(*cast->receiver), ".to(", cast->device, ")");
  const std::string rest = line.Text({cast->callee.end - cast->function.size(), cast->whole.end});
  const bool chained = evidence.call && evidence.chained;
  return Rewritten(message, line, chained ? evidence.call->whole : cast->whole,
                   absl::StrCat(moved, ".", rest));
}

Remedy CureRoundTrip(const CopyEvidence& evidence, const std::string& download) {
  const std::string message =
      absl::StrCat("The data is fetched at ", download,
                   " and comes straight back. Do the work in between on the GPU.");
  const auto& fetch = evidence.cause;
  if (!fetch || !fetch->receiver || !evidence.stays_in_torch)
    return {message, "y = torch_function(x)  # with no .cpu(), .numpy() or .item()"};
  return Rewritten(message, fetch->excerpt, fetch->whole,
                   fetch->excerpt.Receiver(*fetch->receiver));
}

Remedy CurePageable(const Advice& advice, const CopyEvidence& evidence) {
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

Remedy CureFor(const Advice& advice, const CopyEvidence& evidence,
               const std::optional<Site>& cause) {
  switch (advice.rule) {
    case Rule::kRepeatedUpload:
      return CureRepeatedUpload(evidence);
    case Rule::kBuiltOnHost:
      return CureBuiltOnHost(evidence);
    case Rule::kWidenedUpload:
      return CureWidened(evidence);
    case Rule::kRoundTrip:
      return CureRoundTrip(evidence,
                           cause ? FileAndLine(cause->file, cause->line) : "another line");
    case Rule::kPageableCopy:
      return CurePageable(advice, evidence);
    default:
      return CureSync(advice, evidence);
  }
}

}  // namespace

Explanation ExplainAdvice(const Advice& advice, const CopyEvidence& evidence,
                          const std::optional<Site>& cause) {
  Remedy remedy = CureFor(advice, evidence, cause);
  return {evidence.statement ? evidence.statement->text : "", std::move(remedy.message),
          std::move(remedy.hint), std::move(remedy.edit), cause};
}

}  // namespace devguard
