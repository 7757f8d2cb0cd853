// The wording of async-race and stream-race. guard/ordering decides whether there is a race.
#ifndef DEVGUARD_GUARD_RULES_RACES_H_
#define DEVGUARD_GUARD_RULES_RACES_H_

#include <string>

#include "guard/ordering/race.h"
#include "guard/policy/cure.h"

namespace devguard {

// A stream may be held back until the program does something later, so a repair gives up after
// this.
inline constexpr int kLongestRaceWaitSeconds = 10;

Explanation ExplainRace(const Race& race, const SiteTable& sites, const Cure& cure);

// What devguard did, or why it did not wait. Empty if it has not tried.
std::string DescribeOutcome(const Race& race);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_RACES_H_
