#include "guard/torch/muting.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <vector>

#include "guard/abi/locks.h"

namespace devguard {
namespace {

// An explicit instantiation may name a private member, which its friend then hands out.
template <int kNumber>
struct PrivateMember {
  friend auto PointerTo(PrivateMember);
};
template <int kNumber, auto kPointer>
struct Reveal {
  friend auto PointerTo(PrivateMember<kNumber> /*member*/) { return kPointer; }
};
using Callbacks = PrivateMember<0>;
using Definition = PrivateMember<1>;
using IsObserved = PrivateMember<2>;
template struct Reveal<0, &at::RecordFunction::step_callbacks_>;
template struct Reveal<1, &c10::OperatorHandle::operatorDef_>;
template struct Reveal<2, &c10::impl::OperatorEntry::is_observed_>;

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
  if ((call.*PointerTo(Callbacks{})).callbacks_.size() > 1) return ShowAllOperators();
  if (use == nullptr || use->has_kernel || use->is_collective) return;
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op) return;
  auto& flag = const_cast<bool&>(((*op).*PointerTo(Definition{}))->op.*PointerTo(IsObserved{}));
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
