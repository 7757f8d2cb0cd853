#include "guard/fix/text_edits.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

struct TextLine {
  size_t offset;
  absl::string_view text;
  absl::string_view end;
};

// As Python counts them: each ends with LF, CRLF or CR.
std::vector<TextLine> SplitLines(absl::string_view text) {
  std::vector<TextLine> lines;
  for (size_t begin = 0; begin < text.size();) {
    const size_t stop = std::min(text.find_first_of("\r\n", begin), text.size());
    const absl::string_view end = text.substr(stop, text.substr(stop, 2) == "\r\n" ? 2 : 1);
    lines.push_back({begin, text.substr(begin, stop - begin), end});
    begin = stop + end.size();
  }
  return lines;
}

bool ContinuesCharacter(absl::string_view text, size_t at) {
  return at < text.size() && (static_cast<unsigned char>(text[at]) & 0xC0) == 0x80;
}

// The smallest edit that turns a line into `after`, so that edits of one line can be combined.
TextEdit Difference(const Edit& place, int line, const std::string& before,
                    const std::string& after) {
  size_t head = std::mismatch(before.begin(), before.end(), after.begin(), after.end()).first -
                before.begin();
  while (ContinuesCharacter(before, head)) --head;
  size_t tail = 0;
  while (head + tail < std::min(before.size(), after.size()) &&
         before[before.size() - tail - 1] == after[after.size() - tail - 1])
    ++tail;
  while (ContinuesCharacter(before, before.size() - tail)) --tail;
  return {place.file,
          line,
          static_cast<int>(head),
          line,
          static_cast<int>(before.size() - tail),
          after.substr(head, after.size() - head - tail),
          before};
}

// A hint lacks the indentation of its first line.
Patch EditsOf(const Fix& fix, const std::vector<std::string>& lines) {
  if (lines.empty() || !fix.edit) return {};
  const Edit& place = *fix.edit;
  const std::string margin = lines.front().substr(0, lines.front().find_first_not_of(" \t\f"));
  const std::string indented = margin + absl::StrReplaceAll(fix.hint, {{"\n", "\n" + margin}});
  if (place.insert)
    return {{place.file, place.line, 0, place.line, 0, indented + "\n", lines.front()}};
  const std::vector<std::string> hint = absl::StrSplit(fix.hint, '\n');
  if (hint.size() != lines.size())
    return {{place.file, place.line, 0, place.last_line, static_cast<int>(lines.back().size()),
             indented, lines.front()}};
  Patch patch;
  for (size_t i = 0; i < lines.size(); ++i) {
    // Blank lines and those inside a string may be indented less.
    const std::string after = absl::StartsWith(lines[i], margin) ? margin + hint[i] : hint[i];
    if (after != lines[i])
      patch.push_back(Difference(place, place.line + static_cast<int>(i), lines[i], after));
  }
  return patch;
}

// Leaves out how the edit spells the device, which can differ between findings with one cause.
std::string PlaceOfEdit(const TextEdit& edit) {
  std::string place = absl::StrCat(edit.file, ":", edit.line, ":", edit.column);
  if (!absl::EndsWith(edit.text, "\n")) return place;
  const absl::string_view statement = absl::StripLeadingAsciiWhitespace(edit.text);
  return absl::StrCat(place, " ", statement.substr(0, statement.find_first_of(" (")));
}

}  // namespace

void DeriveEdits(Rule rule, const Site& site, LineReader read, Explanation& explanation) {
  const auto edits_of = [&](const Fix& fix) {
    if (!fix.edit) return Patch{};
    Patch patch = EditsOf(fix, read(*fix.edit));
    for (TextEdit& edit : patch) edit.safe = edit.proved = fix.edit->safe;
    return patch;
  };
  explanation.edits = edits_of({explanation.hint, explanation.edit});
  if (explanation.edit && explanation.edits.empty()) {
    explanation.hint.clear();
    explanation.edit.reset();
  }
  explanation.cause =
      absl::StrCat(RuleName(rule), " ",
                   explanation.edits.empty() ? absl::StrCat(site.file, ":", site.line)
                                             : PlaceOfEdit(explanation.edits.front()));
  explanation.alternatives.clear();
  if (!explanation.further_fixes.empty() && !explanation.edits.empty())
    explanation.alternatives.push_back(explanation.edits);
  for (const Fix& fix : explanation.further_fixes) {
    for (const TextEdit& edit : edits_of(fix)) explanation.edits.push_back(edit);
  }
  for (const Fix& fix : std::exchange(explanation.lesser_fixes, {})) {
    if (Patch patch = edits_of(fix); !patch.empty())
      explanation.alternatives.push_back(std::move(patch));
  }
}

absl::StatusOr<std::string> ApplyEdits(absl::string_view text, Patch edits) {
  const auto key = [](const TextEdit& e) {
    return std::tie(e.line, e.column, e.end_line, e.end_column, e.text);
  };
  std::sort(edits.begin(), edits.end(),
            [&](const TextEdit& a, const TextEdit& b) { return key(a) < key(b); });
  edits.erase(std::unique(edits.begin(), edits.end(),
                          [&](const TextEdit& a, const TextEdit& b) { return key(a) == key(b); }),
              edits.end());

  const std::vector<TextLine> lines = SplitLines(text);
  const auto has = [&](int line, int column) {
    return line >= 1 && line <= std::ssize(lines) && column >= 0 &&
           column <= std::ssize(lines[line - 1].text);
  };
  std::string result;
  size_t done = 0;
  for (const TextEdit& edit : edits) {
    if (!has(edit.line, edit.column) || !has(edit.end_line, edit.end_column) ||
        lines[edit.line - 1].text != edit.source)
      return absl::FailedPreconditionError(
          absl::StrCat("line ", edit.line, " has changed since the edit was made"));
    const TextLine& first = lines[edit.line - 1];
    const size_t begin = first.offset + edit.column;
    const size_t end = lines[edit.end_line - 1].offset + edit.end_column;
    if (begin < done || end < begin)
      return absl::InvalidArgumentError(absl::StrCat("two edits overlap on line ", edit.line));
    // The last line may have no end of its own.
    const absl::string_view newline = !first.end.empty() ? first.end
                                      : lines.size() > 1 ? lines.front().end
                                                         : "\n";
    absl::StrAppend(&result, text.substr(done, begin - done),
                    absl::StrReplaceAll(edit.text, {{"\n", newline}}));
    done = end;
  }
  absl::StrAppend(&result, text.substr(done));
  return result;
}

}  // namespace devguard
