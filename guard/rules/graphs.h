// The wording of stale-graph and graph-capture.
#ifndef DEVGUARD_GUARD_RULES_GRAPHS_H_
#define DEVGUARD_GUARD_RULES_GRAPHS_H_

#include "guard/abi/events.h"
#include "guard/ordering/uses.h"
#include "guard/policy/cure.h"

namespace devguard {

// What is no longer as it was when a graph was captured.
struct GraphChange {
  enum Kind : uint8_t {
    kFreed,
    kMoved,
    kGradient,
    kWorkspace,
    kHostValue,
    kReplaced,  // A module or a variable has another tensor, and the old one lives on.
    kSetting,   // Of an optimizer.
    kOverwritten,
  };
  const char* KindName() const;

  Kind kind = kFreed;
  int input = -1;  // These two are positions in the graph's own lists.
  int slot = -1;
  ExpressionId use = kNowhere;   // The first in the capture.
  ExpressionId line = kNowhere;  // That has made the change. For kOverwritten, another's replay.
  bool is_host_memory = false;
  bool is_kept = false;
};

// `others` counts the further changes.
Explanation ExplainStaleGraph(const GraphChange& change, size_t others, ExpressionId captured,
                              const SiteTable& sites, const Cure& cure);

// The program keeps a result, and `replay` is about to overwrite it or has done so.
Explanation ExplainHeldResult(ExpressionId captured, ExpressionId replay, const SiteTable& sites,
                              const Cure& cure);

// `read` gets a tensor that `replay`, of another graph in the pool, has overwritten.
struct SpoiltRead {
  Work read;
  ExpressionId made;
  ExpressionId replay;
};
Explanation ExplainSpoiltRead(const SpoiltRead& spoilt, const SiteTable& sites, const Cure& cure);

// What a capture cannot hold.
struct CaptureFault {
  enum Kind : uint8_t {
    kRefused,
    kPageableCopy,
    kLibraryStart,
    kGenerator,
    kOutsideCall,  // CUDA has refused it, and the current stream is not being captured.
    kUnjoined,
    kLeftOut,  // About these two, torch is silent.
    kHostDraw,
  };

  Kind kind = kRefused;
  CaptureRefusal refusal{};
  Work work;
  bool is_other_thread = false;
};
Explanation ExplainCaptureFault(const CaptureFault& fault, ExpressionId captured,
                                const SiteTable& sites, const Cure& cure);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_RULES_GRAPHS_H_
