// mixed-devices: keeps .cpu() a copy for data that a repair has left on the CPU. See
// bindings/repair/host_copies.h. Needs the GIL.
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/repair/host_copies.h"
#include "bindings/repair/operators.h"

namespace devguard {
namespace {

// The name is spelt out. `x.to(y.device)` may only be the CPU because y is a stand-in too.
bool AsksForHost(const Call& call) {
  bool asks = &call.hook() != to_hook;
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    asks |=
        PyUnicode_CheckExact(argument) && PyUnicode_CompareWithASCIIString(argument, "cpu") == 0;
  });
  return asks;
}

[[gnu::hot]] PyObject* GuardHostCopy(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (result != call.self() || !AsksForHost(call) || InsideGuard::Active()) return result;
  const Place place = PlaceOf(result);
  if (!place.device.is_cpu() || place.storage == nullptr) return result;
  const Origin* known = FindOrigin(place);
  const Caller caller = CurrentCallerWithGil();
  if (known == nullptr || !known->stands_in_for_gpu) {
    if (caller.direct) OriginFor(place).taken_as_host_copy = true;
    return result;
  }
  // torch's own calls, as in Module.cpu(), move the state itself and take no snapshot.
  if (!caller.direct && !caller.through_library) return result;
  Py_DECREF(result);
  return PyObject_CallMethod(call.self(), "clone", nullptr);
}

}  // namespace

extern constexpr Observer kHostSnapshots = {.install = [] {
  HookRequired(TensorBaseType(), "cpu", GuardHostCopy);
  to_hook = &HookRequired(TensorBaseType(), "to", GuardHostCopy);
  to_hook->plain = true;
}};

}  // namespace devguard
