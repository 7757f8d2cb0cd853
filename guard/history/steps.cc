#include "guard/history/steps.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"

namespace devguard {

[[gnu::hot]] StepId StepGraph::Run(Step::Kind kind, const Caller& caller, const char* function,
                                   int variant, absl::Span<const Input> inputs) {
  uint64_t roots = 0;
  for (const Input& input : inputs) roots |= steps_[input.step].roots;
  const uint64_t place = uint64_t{caller.expression} << 32 | static_cast<uint32_t>(variant) << 8 |
                         static_cast<uint32_t>(caller.direct) << 7 | kind;
  const std::tuple key(place, function, caller.direct ? 0 : roots);
  auto found = ids_.find(key);
  if (found == ids_.end()) [[unlikely]] {
    if (steps_.size() == kMaxSteps) return kNoStep;
    steps_.push_back({kind, caller, function});
    found = ids_.emplace(key, steps_.size() - 1).first;
  }
  Step& step = steps_[found->second];
  ++step.count;
  step.roots |= inputs.empty() ? uint64_t{1} << found->second % 64 : roots;
  return found->second;
}

[[gnu::hot]] int StepGraph::Use(StepId id, const Input& input) {
  Step& step = steps_[id];
  auto* known = absl::c_find_if(step.inputs, [&](const Input& other) {
    return other.step == input.step && other.position == input.position &&
           other.callers == input.callers;
  });
  if (known == step.inputs.end()) [[unlikely]] {
    if (step.inputs.size() == kMaxInputs || input.step == kNoStep) {
      step.has_all_inputs = false;
      return -1;
    }
    steps_[input.step].consumers.push_back(id);
    known = &step.inputs.emplace_back(input);
  }
  ++known->count;
  return static_cast<int>(known - step.inputs.begin());
}

std::vector<StepId> StepGraph::Around(StepId id, size_t limit) const {
  std::vector<StepId> found = {id};
  absl::flat_hash_set<StepId> seen = {id};
  const auto add = [&](StepId other) {
    if (found.size() < limit && steps_[other].kind != Step::kFault && seen.insert(other).second)
      found.push_back(other);
  };
  // Ancestors come first, since the cause is among them.
  for (const bool with_consumers : {false, true}) {
    for (size_t i = 0; i < found.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
      const Step& step = steps_[found[i]];
      for (const Input& input : step.inputs) add(input.step);
      for (size_t k = 0; with_consumers && k < std::min(step.consumers.size(), limit); ++k)
        add(step.consumers[k]);
    }
  }
  return found;
}

}  // namespace devguard
