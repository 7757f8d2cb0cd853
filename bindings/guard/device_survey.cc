#include "bindings/guard/device_survey.h"

#include <optional>

namespace devguard {
namespace {

struct DeviceSurvey {
  // Not inlined: one copy of this loop is fewer cache lines than one for each kind of argument.
  [[gnu::hot, gnu::noinline]] void Add(PyObject* argument) {
    ForEachTensor(argument, [this](PyObject* tensor) {
      const Device device = DeviceOf(tensor);
      mixed |= last && *last != device;
      last = device;
    });
  }

  std::optional<Device> last;
  bool mixed = false;
};

}  // namespace

[[gnu::hot]] bool DevicesDiffer(const Call& call) {
  DeviceSurvey survey;
  call.ForEachArgument(
      [&](PyObject* argument, Call::Position /*position*/) { survey.Add(argument); });
  return survey.mixed || (call.hook().takes_host_data && survey.last && survey.last->is_cuda());
}

[[gnu::hot, gnu::flatten]] bool HasMisfitTensors(const Call& call) {
  return !call.hook().accepts_any_devices && DevicesDiffer(call);
}

}  // namespace devguard
