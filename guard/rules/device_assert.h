// device-assert: a value that a kernel asserts on, or another error that ends the CUDA context.
#ifndef DEVGUARD_GUARD_RULES_DEVICE_ASSERT_H_
#define DEVGUARD_GUARD_RULES_DEVICE_ASSERT_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "guard/abi/tensor_facts.h"
#include "guard/asserts/checked_calls.h"
#include "guard/asserts/recent_work.h"
#include "guard/policy/cure.h"

namespace devguard {

// One tensor of one call. It is kept for each launch of the check kernel, so it holds no text.
struct CheckedUse {
  Demand demand;
  TensorFacts tensor;
  ElementType type{};
  uint8_t repeated_dims = 0;  // A bit for each dimension along which the tensor is only expanded.
  Caller caller;
  bool is_method = false;
  ExpressionId made = kNowhere;
  bool was_uploaded = false;
  bool has_other_bad_labels = false;  // Making the bad one the ignore_index would not be enough.
};

Explanation ExplainBadValue(const CheckedUse& use, const Sighting& sighting, const SiteTable& sites,
                            absl::FunctionRef<Cure(const Facts& facts)> find_cure);

// What a CUDA error's text says has ended the context. Empty for any other error.
absl::string_view FatalErrorIn(absl::string_view text);
// Whether a dead context may be behind this error of a library's.
bool MayHideFatalError(absl::string_view text);

struct Candidate {
  Site site;
  WorkKind kind;
  std::string source;
};

inline constexpr size_t kMaxCandidates = 12;
// For when no check kernel has seen the cause. `left_out` counts further candidates.
Explanation ExplainDeadContext(absl::string_view error, const std::vector<Candidate>& candidates,
                               size_t left_out);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_DEVICE_ASSERT_H_
