#include "bindings/guard/backward_passes.h"

#include <thread>

#include "bindings/guard/containment.h"
#include "bindings/guard/scopes.h"
#include "guard/asserts/recent_work.h"
#include "guard/transfers/lost_time.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

BackwardPass* latest_pass = nullptr;

// After an error, autograd returns while other tasks may still be running.
[[gnu::noinline]] void AwaitReaders(const BackwardPass& pass) {
  while (pass.readers > 0) {
    const py::gil_scoped_release unlocked;
    std::this_thread::yield();
  }
}

}  // namespace

[[gnu::hot]] void BeginPass(BackwardPass& pass) {
  if (blocks_exist.load(std::memory_order_relaxed)) [[unlikely]]
    pass.lends_blocks = Contain(Part::kGuard, LendBlocks);
  lost_time.OnGpuCall();
  pass.caller = Frame::Innermost();
  pass.thread = PyThreadState_Get();
  pass.expression = CurrentCallerWithGil().expression;
  recent_work.Note(WorkKind::kOperator, pass.expression, step_counter.clean_syncs());
  pass.earlier = std::exchange(latest_pass, &pass);
  LendCaller(pass.expression);
}

[[gnu::hot]] void EndPass(BackwardPass& pass) {
  if (pass.readers > 0) [[unlikely]]
    AwaitReaders(pass);
  BackwardPass** link = &latest_pass;
  while (*link != &pass) link = &(*link)->earlier;
  *link = pass.earlier;
  LendCaller(latest_pass != nullptr ? latest_pass->expression : kNowhere);
  if (pass.lends_blocks) [[unlikely]]
    RecallBlocks();
}

[[gnu::hot]] bool AnyPassIsRunning() { return latest_pass != nullptr; }

PassReader::PassReader() : pass_(latest_pass) {
  if (pass_ != nullptr) ++pass_->readers;
}

PassReader::~PassReader() {
  if (pass_ != nullptr) --pass_->readers;
}

}  // namespace devguard
