// What a module of _devguard/cures has made of a finding: edits, and the user's own words.
#ifndef DEVGUARD_GUARD_POLICY_CURE_H_
#define DEVGUARD_GUARD_POLICY_CURE_H_

#include <map>
#include <string>
#include <utility>
#include <variant>

#include "guard/policy/findings.h"

namespace devguard {

// Keyword arguments for a cure, from code that knows nothing of Python.
using Facts = std::map<std::string, std::variant<bool, int64_t, std::string>>;

struct Cure {
  std::string Name(const std::string& role, const std::string& fallback = "") const {
    const auto found = names.find(role);
    return found == names.end() || found->second.empty() ? fallback : found->second;
  }

  // The whole explanation, with the rule's own message above the cure's.
  Explanation Below(std::string message) const {
    Explanation whole = explanation;
    whole.message = std::move(message);
    if (!explanation.message.empty()) whole.message += "\n" + explanation.message;
    return whole;
  }

  Explanation explanation;
  std::map<std::string, std::string> names;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_POLICY_CURE_H_
