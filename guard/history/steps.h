// The history of the program's CPU tensors, as a graph. All runs of one call share a step, so the
// graph follows the size of the program and not the length of the run.
#ifndef DEVGUARD_GUARD_HISTORY_STEPS_H_
#define DEVGUARD_GUARD_HISTORY_STEPS_H_

#include <cstdint>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "guard/base/sites.h"

namespace devguard {

using StepId = uint32_t;
inline constexpr StepId kNoStep = 0;

struct Input {
  static constexpr int kKeyword = -2;

  StepId step = kNoStep;  // The latest that has made the tensor or written to it.
  int position = 0;       // Among the call's arguments. -1 is the receiver.
  uint32_t callers = 0;   // Under `devguard fix`, a hash of the user's running frames.
  bool is_written = false;
  bool is_scalar = false;
  int64_t count = 0;
  int64_t bytes = 0;  // Of its first use.
};

struct Step {
  enum Kind : uint8_t {
    kUnseen,  // Stands for the maker of an operand that has no history.
    kResult,
    kPart,  // Its results come in a tuple.
    kWrite,
    kDownload,
    kHostRead,
    kFault,  // Its inputs are wanted on a GPU.
  };

  Kind kind = kUnseen;
  Caller caller;
  const char* function = "";
  bool draws = false;
  bool shares_array = false;   // Its result has the memory of a numpy array.
  bool has_all_inputs = true;  // False past kMaxInputs.
  int64_t count = 0;
  int64_t bytes = 0;           // Of its first result.
  int64_t gradient_bytes = 0;  // What it has copied from GPU tensors that need a gradient.
  uint64_t roots = 0;          // A Bloom filter of the steps without inputs behind it.
  absl::InlinedVector<Input, 2> inputs;
  std::vector<StepId> consumers;
};

// Not thread-safe: Python callers hold the GIL.
class StepGraph {
 public:
  static constexpr size_t kMaxSteps = 1 << 16;
  static constexpr size_t kMaxInputs = 64;

  // Counts one run of a call, or returns kNoStep if the graph is full. Calls beneath one expression
  // of the user's are told apart by `variant`, and by where their inputs come from.
  StepId Run(Step::Kind kind, const Caller& caller, const char* function, int variant,
             absl::Span<const Input> inputs);

  // The input's position in the step, or -1 if there is no room. A new one has a count of 1.
  int Use(StepId id, const Input& input);

  // Up to `limit` steps that are linked to this one, the nearest first. Leaves out other faults.
  std::vector<StepId> Around(StepId id, size_t limit) const;

  // References last until the next Run().
  Step& operator[](StepId id) { return steps_[id]; }
  size_t size() const { return steps_.size(); }

 private:
  std::vector<Step> steps_{1};
  absl::flat_hash_map<std::tuple<uint64_t, const char*, uint64_t>, StepId> ids_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_STEPS_H_
