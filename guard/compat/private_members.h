// Reaches the members of torch's classes that it has no accessor for.
#ifndef DEVGUARD_GUARD_COMPAT_PRIVATE_MEMBERS_H_
#define DEVGUARD_GUARD_COMPAT_PRIVATE_MEMBERS_H_

#include <ATen/core/dispatch/Dispatcher.h>

namespace devguard::compat {

// An explicit instantiation may name a private member, which its friend then hands out.
template <int kNumber>
struct PrivateMember {
  friend auto PointerTo(PrivateMember);
};
template <int kNumber, auto kPointer>
struct Reveal {
  friend auto PointerTo(PrivateMember<kNumber> /*member*/) { return kPointer; }
};
template struct Reveal<0, &at::RecordFunction::step_callbacks_>;
template struct Reveal<1, &c10::OperatorHandle::operatorDef_>;
template struct Reveal<2, &c10::impl::OperatorEntry::is_observed_>;

inline size_t CountCallbacks(const at::RecordFunction& call) {
  return (call.*PointerTo(PrivateMember<0>{})).callbacks_.size();
}

inline c10::impl::OperatorEntry& EntryOf(const c10::OperatorHandle& op) {
  return (op.*PointerTo(PrivateMember<1>{}))->op;
}

inline bool& IsObserved(const c10::OperatorHandle& op) {
  return const_cast<bool&>(EntryOf(op).*PointerTo(PrivateMember<2>{}));
}

}  // namespace devguard::compat

#endif  // DEVGUARD_GUARD_COMPAT_PRIVATE_MEMBERS_H_
