#include "bindings/missing_device.h"

#include <pthread.h>

#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/tensors.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

bool forked = false;

}  // namespace

Obstacle RemappingObstacle() {
  for (const char* name : {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"}) {
    const char* value = std::getenv(name);
    if (int ranks = 0; value != nullptr && absl::SimpleAtoi(value, &ranks) && ranks > 1)
      return Obstacle::kSeveralRanks;
  }
  return PythonFunction("checkpoints", "is_one_of_several_ranks")().cast<bool>()
             ? Obstacle::kSeveralRanks
             : Obstacle::kNone;
}

PyObject* GuardSetDevice(const Call& call) {
  PyObject* result = call.Run();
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
        return incident.Resolve(refusal, [&] { return ExplainFault(incident.stack(), fault); },
                                {[&] { return restore(DeviceName(instead)); },
                                 "Loaded onto " + DeviceName(instead) + ".", bytes});
      },
      refusal);
}

void WatchForks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool IsForked() { return forked; }

bool IsForkRefusal(const Error& error) {
  return forked && !error.has_notes() &&
         absl::StrContains(error.Text(), "Cannot re-initialize CUDA in forked");
}

PyObject* RespondToFork(const Error& error) {
  Incident incident(Rule::kMissingDevice, error);
  incident.Obstruct(Obstacle::kForked);
  return incident.Raise(error, [&] { return ExplainFault(incident.stack(), {CallFault::kFork}); });
}

}  // namespace devguard
