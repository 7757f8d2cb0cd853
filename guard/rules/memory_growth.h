// memory-growth: a holder that keeps the memory of every step, and is not meant to.
#ifndef DEVGUARD_GUARD_RULES_MEMORY_GROWTH_H_
#define DEVGUARD_GUARD_RULES_MEMORY_GROWTH_H_

#include <optional>

#include "guard/memory/growth.h"
#include "guard/memory/survey.h"
#include "guard/policy/evidence.h"

namespace devguard {

// One holder's part of the lines that are rising.
struct GrowingHolder {
  int holder = Holding::kNoHolder;
  int gpu = 0;
  LiveMemory live;
  int64_t saved_bytes = 0;  // Those that only its graph holds.
  MemoryByOrigin origins;
};

// The largest first. Leaves out small ones, models and optimizers.
std::vector<GrowingHolder> GrowingHolders(const Growth& growth, const MemorySurvey& survey);

// Mirrored in _devguard/analysis/growth_evidence.py.
struct GrowthEvidence {
  std::optional<Excerpt> statement;  // The one that adds to the holder.
  std::string function;
  std::optional<Piece> tensor;  // What it adds, if that is one tensor.
  int64_t rows = 0;             // Of a tensor that the statement extends by rows.
  bool keeps_one_per_step = false;
  bool is_limited = false;             // The program takes items out, or bounds their number.
  bool is_working_data = false;        // Each step reads it, or each epoch starts it anew.
  bool is_differentiated = false;      // The source calls backward() on something made from it.
  bool may_be_differentiated = false;  // It goes on to a caller, or to code that cannot be read.
  bool is_evaluation = false;          // By the names of the running functions, or by eval mode.
};

// Nothing if the growth looks meant. `room` is what the GPU has left.
std::optional<Explanation> ExplainGrowth(const Growth& growth, const GrowingHolder& growing,
                                         const MemorySurvey& survey, int64_t room,
                                         const SiteTable& sites, const GrowthEvidence& evidence);

// The statement, changed to keep no graph. Nothing if it adds more than one plain tensor.
std::optional<Fix> DetachWhatIsAdded(const GrowthEvidence& evidence);

std::string DescribeEndOfGrowth(const Site& site, int64_t bytes);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_MEMORY_GROWTH_H_
