#include "guard/rules/async_race.h"

#include "absl/strings/str_format.h"
#include "guard/base/paths.h"

namespace devguard {

Explanation ExplainRace(RaceKind race, const Site& access, const CopyEvidence& copy,
                        const std::optional<Excerpt>& before_access) {
  Explanation explanation;
  if (copy.statement) explanation.source = copy.statement->text;
  explanation.message = absl::StrFormat(
      "%s %s this non_blocking copy's %s%s the copy.\nIf the %s is behind, %s.",
      FileAndLine(access.file, access.line), race.writes ? "overwrites" : "reads",
      race.on_result ? "result" : "source",
      race.from_stream ? " on a stream that has not waited for" : ", and nothing has waited for",
      race.from_stream ? "copy" : "GPU",
      race.on_result ? "the data has not arrived" : "it gets the new data");
  explanation.hint = "torch.cuda.synchronize()";
  const bool same_statement = before_access && copy.statement &&
                              before_access->file == copy.statement->file &&
                              before_access->line == copy.statement->line;
  if (before_access && !same_statement) {
    explanation.edit = before_access->InsertBefore();
  } else if (copy.call && !copy.call->Keyword("non_blocking").empty()) {
    explanation.hint =
        copy.call->excerpt.With(copy.call->whole, copy.call->Spell("non_blocking", "False"));
    // A blocking copy gives the same data, and only adds a wait. A graph cannot capture one, but
    // neither can it capture the host's access in the same statement.
    const Edit edit = copy.call->excerpt.Replace();
    explanation.edit = same_statement && !race.from_stream ? edit.Safe() : edit;
  }
  return explanation;
}

}  // namespace devguard
