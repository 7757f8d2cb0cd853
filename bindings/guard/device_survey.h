// Looks at the devices of a call's tensors, before it runs. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_DEVICE_SURVEY_H_
#define DEVGUARD_BINDINGS_GUARD_DEVICE_SURVEY_H_

#include <cstring>
#include <utility>

#include "bindings/guard/tensors.h"

namespace devguard {

// Whether its tensors are on several devices, or on a GPU while it may want one on the host.
bool DevicesDiffer(const Call& call);
// The same, but false for a call that accepts any devices.
bool HasMisfitTensors(const Call& call);

// A quick test that is true for nearly all correct calls. False means that HasMisfitTensors() has
// to decide. It reads only memory that torch is about to read anyway.
[[gnu::always_inline]] inline bool PlainlyOnOneDevice(PyObject* self, void* tuple, void* keywords,
                                                      const Hook& hook) {
  if (hook.convention != Hook::kTupleAndDict || keywords != nullptr) [[unlikely]]
    return hook.convention == Hook::kNoArguments || hook.accepts_any_devices;
  constexpr uint32_t kNone = UINT32_MAX;
  uint32_t common = kNone;
  const auto fits = [&](PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    if (type != torch.tensor && type != torch.parameter) {
      return Py_IS_TYPE(type, &PyType_Type) &&
             (type->tp_flags & (Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS)) == 0;
    }
    uint16_t device = 0;
    std::memcpy(&device, static_cast<char*>(Unwrap(object)) + torch.api.device_offset, 2);
    const uint32_t before = std::exchange(common, device);
    return before == kNone || before == device;
  };
  if (self != nullptr && !fits(self)) return false;
  const auto* arguments = static_cast<PyTupleObject*>(tuple);
  for (Py_ssize_t i = 0; i < arguments->ob_base.ob_size; ++i) {
    if (!fits(arguments->ob_item[i])) return false;
  }
  return true;
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_DEVICE_SURVEY_H_
