#include "bindings/backward_passes.h"

#include <thread>

namespace devguard {
namespace {

BackwardPass* latest_pass = nullptr;
BackwardPass* spare_pass = nullptr;  // One pass after another allocates nothing.

[[gnu::always_inline]] inline void LendLatestPass() {
  const bool any = latest_pass != nullptr;
  LendCaller(any ? latest_pass->spot : kNowhere, any ? latest_pass->task : Task{});
  lent_scope = any ? &latest_pass->scope : nullptr;
}

[[gnu::noinline]] bool PrepareSparePass() {
  bool prepared = false;
  ContainAll(Part::kGuard, [&] {
    Scope scope = CurrentScope();  // First, since it may run Python, and so another thread.
    if (spare_pass == nullptr) spare_pass = new BackwardPass;
    spare_pass->scope = std::move(scope);
    prepared = true;
  });
  return prepared;
}

// After an error, autograd returns while other tasks may still be running.
[[gnu::noinline]] void AwaitReaders(const BackwardPass& pass) {
  while (pass.readers > 0) {
    const py::gil_scoped_release unlocked;
    std::this_thread::yield();
  }
}

[[gnu::noinline]] void DropSparePass() { delete std::exchange(spare_pass, nullptr); }

}  // namespace

[[gnu::hot]] BackwardPass* BeginPass() {
  if ((spare_pass == nullptr || scopes_exist) && !PrepareSparePass()) [[unlikely]]
    return nullptr;
  BackwardPass* pass = std::exchange(spare_pass, nullptr);
  pass->caller = Frame::Innermost();
  pass->spot = CurrentCallerWithGil().spot;
  pass->task = CurrentTask();
  pass->earlier = std::exchange(latest_pass, pass);
  LendLatestPass();
  return pass;
}

[[gnu::hot]] std::unique_ptr<Explanation> EndPass(BackwardPass* pass) {
  if (pass->readers > 0) [[unlikely]]
    AwaitReaders(*pass);
  BackwardPass** link = &latest_pass;
  while (*link != pass) link = &(*link)->earlier;
  *link = pass->earlier;
  LendLatestPass();
  if (spare_pass != nullptr) [[unlikely]]
    DropSparePass();
  spare_pass = pass;
  return std::move(pass->refusal);
}

BackwardPass* LatestPass() { return latest_pass; }

}  // namespace devguard
