// async-race: the message and the hint. StreamOrder decides whether there is a race.
#ifndef DEVGUARD_GUARD_RULES_ASYNC_RACE_H_
#define DEVGUARD_GUARD_RULES_ASYNC_RACE_H_

#include <optional>

#include "guard/policy/evidence.h"
#include "guard/policy/findings.h"

namespace devguard {

struct RaceKind {
  bool on_result = false;  // Otherwise it is on the copy's source.
  bool writes = false;
  bool from_stream = false;  // Another stream touches the data, and not the host.
};
Explanation ExplainRace(RaceKind race, const Site& access, const CopyEvidence& copy,
                        const std::optional<Excerpt>& before_access);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_ASYNC_RACE_H_
