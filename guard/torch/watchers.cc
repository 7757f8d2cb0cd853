#include "guard/torch/watchers.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include <utility>

namespace devguard {
namespace {

using c10::impl::TorchDispatchModeTLS;

// The keys that lead to the tracer, and to dispatch modes above and below autograd.
constexpr c10::DispatchKeySet kRecordingKeys({c10::DispatchKey::Tracer, c10::DispatchKey::Python,
                                              c10::DispatchKey::PythonTLSSnapshot,
                                              c10::DispatchKey::PreDispatch});

thread_local Watchers hidden;

// torch refuses this while the tracer's key is excluded. Both callers set all keys afterwards.
void SetTrace(std::shared_ptr<torch::jit::tracer::TracingState> trace) {
  c10::impl::tls_set_dispatch_key_excluded(c10::DispatchKey::Tracer, false);
  torch::jit::tracer::setTracingState(std::move(trace));
}

}  // namespace

Watchers CurrentWatchers() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const bool hooks = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  const bool traces = torch::jit::tracer::isTracing() ||
                      TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY) ||
                      keys.included_.has(c10::DispatchKey::PreDispatch);
  return {.saved_tensor_hooks = hooks && c10::GradMode::is_enabled(),
          .recorder = hidden.recorder || (keys.included_ - keys.excluded_).has_any(kRecordingKeys),
          .tracer = hidden.tracer || traces};
}

Unwatched::Unwatched()
    : outer_(std::exchange(hidden, CurrentWatchers())),
      // torch.compile has this switch, to keep the hooks from running while it traces.
      hooks_were_off_(at::SavedTensorDefaultHooks::set_tracing(true)),
      trace_(torch::jit::tracer::getTracingState()),
      modes_(TorchDispatchModeTLS::get_state()),
      keys_(c10::impl::tls_local_dispatch_key_set()) {
  SetTrace(nullptr);
  TorchDispatchModeTLS::set_state({});
  c10::impl::LocalDispatchKeySet plain = keys_;
  plain.included_ = plain.included_ - kRecordingKeys;
  c10::impl::_force_tls_local_dispatch_key_set(plain);
}

Unwatched::~Unwatched() {
  TorchDispatchModeTLS::set_state(std::move(modes_));
  SetTrace(std::move(trace_));
  c10::impl::_force_tls_local_dispatch_key_set(keys_);
  at::SavedTensorDefaultHooks::set_tracing(hooks_were_off_);
  hidden = outer_;
}

}  // namespace devguard
