// missing-device: devices that this process does not have, where the request does not reach the
// dispatcher. Everything here needs the GIL.

#include "bindings/guard/containment.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/absent_gpus.h"
#include "bindings/repair/stand_ins.h"
#include "guard/base/format.h"

namespace devguard {
namespace {

// They only run on failure, until an absent GPU has been selected.
std::vector<Hook*>* device_choices = nullptr;

// torch.cuda.set_device() and `with torch.cuda.device()`.
PyObject* GuardSetDevice(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr) SelectRealGpu();
  if (result != nullptr || call.positional().size() != 1 ||
      !PyLong_Check(call.positional().front()))
    return result;
  return OnError([&](const Error& error) {
    if (IsForkRefusal(error)) return RespondToFork(error);
    const int index = py::cast<int>(call.positional().front());
    if (GpuCount() == 0 || index < GpuCount() || index > INT8_MAX) return error.Restore();
    Incident incident(Rule::kMissingDevice, error);
    incident.Obstruct(RemappingObstacle());
    const CallFault fault{
        CallFault::kOrdinal, {Device::kCuda, static_cast<int8_t>(index)}, {Device::kCuda}};
    const auto stay = [&] {
      SelectAbsentGpu(index);
      for (Hook* hook : *device_choices) hook->only_on_failure = false;
      const py::object current = TorchCuda().attr("current_device")();
      return Checked(call.RunWithFirst(current.ptr()));
    };
    return incident.Resolve([&] { return error.Restore(); },
                            [&] { return ExplainFault(incident.stack(), fault); },
                            {stay, "Used the current GPU instead.", 0});
  });
}

PyObject* RespondToCheckpoint(py::handle location, py::handle refuse, py::handle restore,
                              int64_t bytes) {
  const auto refusal = [&] { return PyObject_CallNoArgs(refuse.ptr()); };
  return SlowPath(
      [&] {
        Incident incident(Rule::kMissingDevice, PyExc_RuntimeError);
        const bool has_gpu = TorchCuda().attr("is_available")().cast<bool>();
        const Device instead = has_gpu ? Device{Device::kCuda} : Device{};
        if (has_gpu) incident.Obstruct(RemappingObstacle());
        const CallFault fault{CallFault::kCheckpoint, ParseDevice(location.ptr()), instead};
        const auto load = [&] {
          py::object storage = restore(DeviceName(instead));
          if (fault.found.index > 0)
            MarkAsStandIn({.storage = StorageImplOf(storage), .device = instead}, fault.found);
          return storage;
        };
        return incident.Resolve(refusal, [&] { return ExplainFault(incident.stack(), fault); },
                                {load, "Loaded onto " + DeviceName(instead) + ".", bytes});
      },
      refusal);
}

void BindCheckpoints(py::module_& module) {
  module.def("missing_checkpoint_device",
             [](py::handle location, py::handle refuse, py::handle restore, int64_t bytes) {
               return Checked(RespondToCheckpoint(location, refuse, restore, bytes));
             });
}

void HookDeviceChoice() {
  device_choices = new std::vector(HookPrivate(PrivateFunction::kSetDevice, GuardSetDevice));
  for (Hook* hook : *device_choices) hook->only_on_failure = true;
  WatchForks();
}

}  // namespace

extern constexpr Observer kMissingDevice = {.bind = BindCheckpoints, .install = HookDeviceChoice};

}  // namespace devguard
