// What can see an operator run, and so would also see an attempt that torch refuses.
#ifndef DEVGUARD_GUARD_TORCH_WATCHERS_H_
#define DEVGUARD_GUARD_TORCH_WATCHERS_H_

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <memory>

#include "guard/abi/torch_api.h"

namespace torch::jit::tracer {
struct TracingState;
}

namespace devguard {

// Those of this thread, including the ones that an Unwatched is hiding.
Watchers CurrentWatchers();

// While it lives, none of this thread's watchers sees anything.
class Unwatched {
 public:
  Unwatched();
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
  ~Unwatched();

 private:
  Watchers outer_;
  bool hooks_were_off_;
  std::shared_ptr<torch::jit::tracer::TracingState> trace_;
  c10::impl::TorchDispatchModeTLS modes_;
  c10::impl::LocalDispatchKeySet keys_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_WATCHERS_H_
