// Where each operand of a refused operator has to go. Pure functions.
#ifndef DEVGUARD_GUARD_REPAIR_PLACEMENT_H_
#define DEVGUARD_GUARD_REPAIR_PLACEMENT_H_

#include <optional>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "guard/abi/tensor_facts.h"
#include "guard/base/rule_table.h"
#include "guard/policy/policy.h"

namespace devguard {

struct Plan {
  bool found() const { return stray >= 0; }

  Rule rule = Rule::kMixedDevices;
  int stray = -1;   // The operand to blame, or -1 if the devices are in order.
  int anchor = -1;  // An operand that is already where the stray has to go, or -1.
  // Only CPU scalars are out of place. Many operators accept those, so the arguments alone do not
  // show that devices caused the refusal.
  bool doubtful = false;
  Obstacle obstacle = Obstacle::kNone;
  // Where the results belong, if the operator has to run elsewhere to draw from its generator.
  std::optional<Device> result;
};

// Sets every operand's destination, and marks the writes that the schema does not declare.
// `op` is a qualified name without the overload, such as "aten::add_".
Plan PlanPlacement(absl::string_view op, absl::Span<Operand> operands, int gpu_count,
                   bool training = true);

// Changes a plan for mixed devices so that an in-place operator runs where its target lives. A copy
// back would also write the elements that the operator leaves alone, over other threads' updates.
// Returns whether it has changed anything.
bool RunAtTarget(absl::string_view op, absl::Span<Operand> operands);

// Whether the planned call updates running statistics in a copy, which has to be copied back.
bool MovesHiddenWrite(absl::string_view op, absl::Span<const Operand> operands);

// Whether an error's text points to devices. Only asked where the plan alone cannot tell.
bool BlamesDevices(absl::string_view error);

// Whether the operator copies between devices, or reads only the shape of its other operand.
bool AcceptsAnyDevices(absl::string_view name);

// Whether the operator can refuse operands that are all on one GPU.
bool TakesHostArguments(absl::string_view name);

// Whether a refusal can come after the first writes, so that the call must be checked beforehand.
bool WritesBeforeRefusing(absl::string_view name);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPAIR_PLACEMENT_H_
