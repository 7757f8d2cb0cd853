// The backward passes that are running. Autograd does not say which of them a task belongs to, so
// its threads borrow the caller and the scope of the latest. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_BACKWARD_PASSES_H_
#define DEVGUARD_BINDINGS_BACKWARD_PASSES_H_

#include <memory>

#include "bindings/frames.h"
#include "bindings/scopes.h"
#include "guard/core/findings.h"

namespace devguard {

struct BackwardPass {
  Frame caller{nullptr};
  SpotId spot = kNowhere;
  int readers = 0;  // Threads that are looking at the caller's frames.
  Task task;
  Scope scope;
  std::unique_ptr<Explanation> refusal;  // For the error that autograd is about to raise.
  BackwardPass* earlier = nullptr;
};

// Null if the guard has failed.
BackwardPass* BeginPass();
// Waits for its readers, and returns its refusal.
std::unique_ptr<Explanation> EndPass(BackwardPass* pass);

BackwardPass* LatestPass();  // Null if none is running.

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_BACKWARD_PASSES_H_
