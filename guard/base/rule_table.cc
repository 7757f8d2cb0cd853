#include "guard/base/rule_table.h"

#include <string>
#include <vector>

#include "guard/base/suggestions.h"

namespace devguard {
namespace {

#define DEVGUARD_ROW(id, ...) {__VA_ARGS__},
constexpr RuleRow kRuleRows[] = {DEVGUARD_FAULT_RULES(DEVGUARD_ROW) DEVGUARD_ADVICE_RULES(
    DEVGUARD_ROW) DEVGUARD_MEMORY_RULES(DEVGUARD_ROW)};
#undef DEVGUARD_ROW
static_assert(kRuleCount <= RuleSet().size());

}  // namespace

const RuleRow& RowOf(Rule rule) { return kRuleRows[static_cast<int>(rule)]; }

absl::StatusOr<Rule> ParseRule(absl::string_view name) {
  const std::string wanted = Normalize(name);
  std::vector<std::string> names;
  for (const RuleRow& row : kRuleRows) {
    if (wanted == row.name) return static_cast<Rule>(&row - kRuleRows);
    names.emplace_back(row.name);
  }
  return UnknownWord("rule", name, names);
}

}  // namespace devguard
