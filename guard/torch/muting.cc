#include "guard/torch/muting.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <vector>

#include "guard/abi/locks.h"
#include "guard/compat/private_members.h"

namespace devguard {
namespace {

struct Muted {
  static Muted& Get() {
    static auto* const muted = new Muted;
    return *muted;
  }

  Mutex mutex;
  std::vector<bool*> flags;  // torch's own operators are never removed.
};
std::atomic<bool> has_other_observer = false;

}  // namespace

void MuteIfIdle(const at::RecordFunction& call, const DataUse* use) {
  if (has_other_observer.load(std::memory_order_relaxed)) return;
  if (compat::CountCallbacks(call) > 1) return ShowAllOperators();
  if (use == nullptr || use->has_kernel || use->is_collective) return;
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op) return;
  bool& flag = compat::IsObserved(*op);
  const std::lock_guard lock(Muted::Get().mutex);
  if (!has_other_observer && std::atomic_ref(flag).exchange(false))
    Muted::Get().flags.push_back(&flag);
}

void UnmuteOperators() {
  const std::lock_guard lock(Muted::Get().mutex);
  for (bool* flag : std::exchange(Muted::Get().flags, {})) std::atomic_ref(*flag).store(true);
}

void ShowAllOperators() {
  has_other_observer = true;
  UnmuteOperators();
}

}  // namespace devguard
