// The backward passes that are running. Autograd does not say which of them a task belongs to, so
// its threads borrow the caller of the latest. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_BACKWARD_PASSES_H_
#define DEVGUARD_BINDINGS_GUARD_BACKWARD_PASSES_H_

#include <memory>

#include "bindings/cpython/frames.h"
#include "guard/policy/findings.h"

namespace devguard {

struct BackwardPass {
  Frame caller{nullptr};
  const void* thread = nullptr;  // The caller's PyThreadState.
  ExpressionId expression = kNowhere;
  int readers = 0;  // Threads that are looking at the caller's frames.
  bool lends_blocks = false;
  std::unique_ptr<Explanation> refusal;  // For the error that autograd is about to raise.
  BackwardPass* earlier = nullptr;
};

void BeginPass(BackwardPass& pass);
void EndPass(BackwardPass& pass);  // Waits for its readers.
bool AnyPassIsRunning();

// While it lives, the latest pass cannot return, so its caller's frames stand still.
class PassReader {
 public:
  PassReader();
  PassReader(const PassReader&) = delete;
  PassReader& operator=(const PassReader&) = delete;
  ~PassReader();

  BackwardPass* pass() const { return pass_; }  // Null if none is running.

 private:
  BackwardPass* pass_;
};

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_BACKWARD_PASSES_H_
