// Turns evidence into a message and the line of code that cures the cause. Pure functions.
#ifndef DEVGUARD_GUARD_CORE_HINTS_H_
#define DEVGUARD_GUARD_CORE_HINTS_H_

#include <optional>
#include <string>

#include "guard/core/advice.h"
#include "guard/core/evidence.h"
#include "guard/core/findings.h"
#include "guard/core/tensor_facts.h"

namespace devguard {

// What the origin table knows of a tensor.
struct History {
  std::optional<Site> made;
  bool moved = false;  // `made` is a copy from another device.
  std::string placed_by;
};

struct Stray {
  std::string op;  // Without its namespace.
  Operand operand;
  bool has_anchor = true;  // False if the argument belongs on the CPU whatever the others are.
  History history;
};

Explanation ExplainStray(const Stray& stray, const StrayEvidence& evidence);

// `reader` is the package that asked for the data, or empty if the user's own line did.
Explanation ExplainHostRead(const TensorFacts& tensor, const History& history,
                            const std::string& reader, const HostReadEvidence& evidence);

// A numpy array as the second operand of a GPU tensor's arithmetic.
Explanation ExplainArrayOperand(const TensorFacts& tensor, const StrayEvidence& evidence);

struct CallFault {
  enum Kind : uint8_t {
    kGenerator,          // It is on `found`, and the data on `wanted`.
    kLegacyConstructor,  // It was given the device `wanted`.
    kPinning,            // The data is on `found`.
    kOrdinal,            // `found` does not exist.
    kCheckpoint,         // It was saved from `found`, which does not exist.
    kMetaWeights,
    kFork,
  };

  // What to look for in the source, for CallEvidence's `earlier` and `literal`.
  const char* earlier_function() const;
  std::string literal() const;

  Kind kind;
  Device found;
  Device wanted;
};

Explanation ExplainCall(const CallFault& fault, const CallEvidence& evidence);

Explanation ExplainAdvice(const Advice& advice, const CopyEvidence& evidence,
                          const std::optional<Site>& cause);

struct RaceKind {
  bool on_result = false;  // Otherwise it is on the copy's source.
  bool writes = false;
  bool from_stream = false;  // Another stream touches the data, and not the host.
};
Explanation ExplainRace(RaceKind race, const Site& access, const CopyEvidence& copy,
                        const std::optional<Excerpt>& before_access);

enum class LeafSymptom : uint8_t { kEmptyGrad, kOrphaned, kStale, kRefusedByOptimizer };
Explanation ExplainMovedLeaf(LeafSymptom symptom, const Site& access, const CopyEvidence& copy);

// "It was made at model.py:9", or empty if that is not known.
std::string Provenance(const History& history);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_CORE_HINTS_H_
