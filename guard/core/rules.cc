#include "guard/core/rules.h"

#include <string>
#include <vector>

#include "guard/core/words.h"

namespace devguard {
namespace {

struct RuleRow {
  Rule rule;
  const char* name;
  const char* severity;
};

#define DEVGUARD_ROW(id, name, severity) {Rule::id, name, severity},
constexpr RuleRow kRules[] = {DEVGUARD_RULES(DEVGUARD_ROW)};
#undef DEVGUARD_ROW
static_assert(std::size(kRules) == kRuleCount && kRuleCount <= RuleSet().size());

}  // namespace

const char* RuleName(Rule rule) { return kRules[static_cast<int>(rule)].name; }

const char* SeverityName(Rule rule) { return kRules[static_cast<int>(rule)].severity; }

bool IsAdvice(Rule rule) { return absl::string_view(SeverityName(rule)) == "advice"; }

absl::StatusOr<Rule> ParseRule(absl::string_view name) {
  const std::string wanted = Normalize(name);
  std::vector<std::string> names;
  for (const RuleRow& row : kRules) {
    if (wanted == row.name) return row.rule;
    names.emplace_back(row.name);
  }
  return UnknownWord("rule", name, names);
}

}  // namespace devguard
