#include "guard/policy/evidence.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace devguard {

std::string SourceCall::Keyword(const std::string& keyword) const {
  const auto found = std::find(keywords.begin(), keywords.end(), keyword);
  return found == keywords.end() ? "" : excerpt.Text(arguments[found - keywords.begin()]);
}

std::string SourceCall::Spell(const std::string& keyword, const std::string& value,
                              size_t position) const {
  const auto with = [&](size_t begin, size_t end, const std::string& text) {
    return absl::StrCat(excerpt.Text({whole.begin, begin}), text, excerpt.Text({end, whole.end}));
  };
  // Where an argument ends, with any parentheses around it.
  const auto end_of = [&](size_t index) {
    size_t end = arguments[index].end;
    for (size_t at = end; at + 1 < whole.end && absl::StrContains(") \t\n", excerpt.text[at]); ++at)
      end = excerpt.text[at] == ')' ? at + 1 : end;
    return end;
  };
  const std::string setting = absl::StrCat(keyword, "=", value);
  const size_t count = arguments.size();
  const size_t index = std::find(keywords.begin(), keywords.end(), keyword) - keywords.begin();
  if (index < count && !value.empty())
    return with(arguments[index].begin, arguments[index].end, value);
  if (index < count && index > 0) return with(end_of(index - 1), end_of(index), "");
  if (index < count) {
    const size_t next =
        count > 1 ? excerpt.text.find_first_not_of(", \t\n", end_of(0)) : whole.end - 1;
    return with(excerpt.text.rfind(keyword, arguments[0].begin - 1 - keyword.size()), next, "");
  }
  if (value.empty()) return excerpt.Text(whole);
  if (position < count && keywords[position].empty()) {
    const bool is_last = position + 1 == count || !keywords[position + 1].empty();
    return with(arguments[position].begin, arguments[position].end, is_last ? setting : value);
  }
  if (count == 0) return with(whole.end - 1, whole.end - 1, setting);
  // A lone generator expression shares the call's parentheses.
  if (arguments.back().end == whole.end)
    return with(arguments.back().begin, whole.end,
                absl::StrCat("(", excerpt.Text(arguments.back()), ", ", setting, ")"));
  return with(end_of(count - 1), end_of(count - 1), ", " + setting);
}

}  // namespace devguard
