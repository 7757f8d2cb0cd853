#include "guard/policy/evidence.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace devguard {

std::string SourceCall::Keyword(const std::string& keyword) const {
  const auto found = std::find(keywords.begin(), keywords.end(), keyword);
  return found == keywords.end() ? "" : excerpt.Text(arguments[found - keywords.begin()]);
}

std::string SourceCall::Spell(const std::string& keyword, const std::string& value) const {
  std::vector<std::string> parts;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (keywords[i] == keyword) continue;
    const char* sign = keywords[i].empty() || keywords[i] == "**" ? "" : "=";
    parts.push_back(absl::StrCat(keywords[i], sign, excerpt.Text(arguments[i])));
  }
  if (!value.empty()) parts.push_back(absl::StrCat(keyword, "=", value));
  return absl::StrCat(excerpt.Text(callee), "(", absl::StrJoin(parts, ", "), ")");
}

}  // namespace devguard
