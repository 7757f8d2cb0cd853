#include "guard/fix/text_edits.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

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

}  // namespace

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
