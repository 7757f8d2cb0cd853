#include "bindings/guard/observers.h"

#include <algorithm>
#include <bit>

namespace devguard {
namespace {

uint64_t BitOf(const Observer& observer) {
  return uint64_t{1} << (std::ranges::find(observers, &observer) - observers.begin());
}

template <typename Member, typename... Arguments>
bool NotifyInterested(Member Observer::*member, Arguments&... arguments) {
  for (auto bits = static_cast<uint32_t>(interests); bits != 0; bits &= bits - 1) {
    const Member notify = observers[std::countr_zero(bits)]->*member;
    if (notify != nullptr && !notify(arguments...)) return false;
  }
  return true;
}

}  // namespace

void SetInterest(const Observer& observer, Interest interest) {
  const uint64_t any = BitOf(observer);
  const uint64_t every_call = any << kMaxObservers;
  interests &= ~(any | every_call);
  if (interest != Interest::kNothing) interests |= any;
  if (interest == Interest::kEveryCall) interests |= every_call;
}

bool IsInterested(const Observer& observer) { return (interests & BitOf(observer)) != 0; }

bool NotifyBeforeCall(Call& call) { return NotifyInterested(&Observer::before_call, call); }

bool NotifyAfterCall(const Call& call, PyObject* result) {
  return NotifyInterested(&Observer::after_call, call, result);
}

[[gnu::hot]] bool NotifyBeforeBackward(const Call& call) {
  return std::ranges::all_of(ListenersOf<&Observer::before_backward>(),
                             [&](auto listener) { return listener(call); });
}

}  // namespace devguard
