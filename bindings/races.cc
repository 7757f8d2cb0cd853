#include "bindings/races.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/operator_names.h"
#include "bindings/planners.h"
#include "bindings/success_path.h"
#include "bindings/tensors.h"
#include "bindings/transfers.h"

namespace devguard {
namespace {

struct Race {
  AsyncCopy copy;
  Access access;
};

// A copy on the default stream can only race on the GPU while another stream is current.
bool on_side_stream = false;

void UpdateRaceAlerts() {
  const unsigned pending = Runtime::Get().stream_order().pending();
  const bool on_gpu = (pending & StreamOrder::kOnSideStream) != 0 ||
                      (on_side_stream && (pending & StreamOrder::kOnDefaultStream) != 0);
  alerts &= ~kAnyInFlight;
  alerts |= ((pending & StreamOrder::kUpload) != 0 ? kUploadInFlight : 0) |
            ((pending & StreamOrder::kDownload) != 0 ? kDownloadInFlight : 0) |
            (on_gpu ? kGpuBufferInFlight : 0);
}

PyObject* AfterStreamChange(const Call& call) {
  PyObject* result = call.Run();
  if (result == nullptr) return nullptr;
  ContainAll(Part::kSilentFaults, [] {
    on_side_stream = CurrentStream({Device::kCuda}).type == Fence::kNonBlockingStream;
    UpdateRaceAlerts();
  });
  return result;
}

// Only now, so that a program with no such copies pays nothing for these hooks.
void HookStreamsAndReaders(bool needs_readers) {
  static bool streams = false;
  static bool readers = false;
  if (!std::exchange(streams, true)) {
    for (const char* name : {"_cuda_setStream", "_accelerator_setStream"})
      HookIfPresent(TorchC().ptr(), name, AfterStreamChange);
  }
  if (!needs_readers || std::exchange(readers, true)) return;
  for (const char* name : {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}) {
    const py::object method = py::getattr(reinterpret_cast<PyObject*>(torch.tensor_base), name);
    if (PyMethodDef* definition = DefinitionOf(method.ptr())) {
      HookDefinition(*definition, name, [](const Call& call) { return call.Run(); }).access =
          Hook::kExports;
    }
  }
}

// `gpu` is where the call runs or copies to, if that is a GPU. A pinned buffer goes there by a copy
// on the current stream, unless the host has to read it as a number or to pack it first.
std::optional<Race> RaceOf(const TensorFacts& tensor, bool writes, std::optional<Device> gpu,
                           bool is_copy) {
  const StreamOrder& order = Runtime::Get().stream_order();
  Access access{tensor.place.storage, tensor.extent, writes};
  if (!order.Conflict(access)) return std::nullopt;
  if (tensor.place.device.is_cuda()) {
    access.stream = CurrentStream(tensor.place.device);
  } else if (gpu && !tensor.extent.has_holes && (is_copy || !tensor.place.scalar)) {
    access.stream = CurrentStream(*gpu);
  }
  std::optional<AsyncCopy> copy = order.Conflict(access);
  return copy ? std::optional(Race{*std::move(copy), access}) : std::nullopt;
}

// As in x.cuda(), x.to("cuda") and x.to(device).
bool CopiesToGpu(const Call& call) {
  bool found = call.hook().name == absl::string_view("cuda");
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    if (PyUnicode_CheckExact(argument) || Py_IS_TYPE(argument, torch.device))
      found |= absl::StartsWith(std::string(py::str(argument)), "cuda");
  });
  return found;
}

// From the arguments alone. It is too eager: the call may only take a view.
std::optional<Race> SuspectRace(const Call& call) {
  const StreamOrder& order = Runtime::Get().stream_order();
  const auto writes = [&](Call::Position position) {
    return call.hook().access == Hook::kUnknown || IsWritten(call, position);
  };
  std::optional<Device> gpu;
  bool in_use = false;
  bool opaque = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    if (place.device.is_cuda()) gpu = place.device;
    opaque |= place.opaque;
    in_use = in_use || order.Conflict({place.storage, Extent::All(), writes(position)});
  });
  if (!in_use || opaque) return std::nullopt;
  if (!gpu && call.hook().copies && CopiesToGpu(call)) gpu = Device{Device::kCuda};
  std::optional<Race> race;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (!race)
      race = RaceOf(torch.api.describe(Unwrap(tensor)), writes(position), gpu, call.hook().crosses);
  });
  return race;
}

// Follows the call down to its first operator that touches data, and stops it there.
std::optional<Race> ConfirmRace(const Call& call, const Race& suspected) {
  std::vector<Operand> operands;
  bool is_copy = false;
  {
    const Inside inside;
    Preview(call, [&](const OperatorCall& op) {
      absl::string_view name = op.name;
      const bool builtin = absl::ConsumePrefix(&name, "aten::");
      const Hook::Access access = AccessOf(name);
      if (builtin && access == Hook::kNoData) return Planner::kAbort;
      if (builtin && access != Hook::kExports && (op.is_view || op.is_composite))
        return Planner::kDescend;
      if (IsPreparation(op) && !op.is_view) return Planner::kRun;
      if (!builtin || op.returns_tensors || access != Hook::kReads)
        operands.assign(op.operands, op.operands + op.count);
      is_copy = AcceptsAnyDevices(name);
      return Planner::kAbort;
    });
  }
  std::optional<Device> gpu;
  bool has_buffer = false;
  for (const Operand& operand : operands) {
    if (operand.device().is_cuda()) gpu = operand.device();
    has_buffer |= operand.tensor.place.storage == suspected.access.storage;
  }
  for (const Operand& operand : operands) {
    if (std::optional<Race> race = RaceOf(operand.tensor, operand.written, gpu, is_copy))
      return race;
  }
  // A composite operator that began with its other operands will come to this one.
  const bool comes_later = !operands.empty() && !has_buffer && call.hook().access == Hook::kReads;
  return comes_later ? std::optional(suspected) : std::nullopt;
}

void AwaitCopy(const AsyncCopy& copy) {
  const Inside inside;
  TorchCuda().attr("synchronize")(int{copy.device.index});
}

// Throws an Interruption in strict mode.
void RespondToRace(const Race& race) {
  Incident incident(Rule::kAsyncRace, race.copy.spot);
  incident.ObstructIfCapturing();
  if (incident.repair()) AwaitCopy(race.copy);
  Runtime::Get().stream_order().Forget(race.access.storage);
  const bool on_host_buffer = race.access.storage == race.copy.host.storage.get();
  const RaceKind kind{on_host_buffer == race.copy.download, race.access.writes,
                      race.access.stream.has_value()};
  incident.Flag(incident.repair() ? "Waited for the copy." : "", [&] {
    const Stack& stack = incident.stack();
    return ExplainRace(kind, Runtime::Get().sites().SiteOf(stack.spot),
                       CollectCopyEvidence(race.copy.spot, kNowhere), ExcerptBefore(stack));
  });
}

AsyncCopy::Buffer WatchBuffer(PyObject* tensor) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  if (facts.place.storage == nullptr) return {};
  torch.api.watch(facts.place.storage);
  return {{facts.place.storage, torch.api.unwatch}, facts.extent};
}

}  // namespace

void WatchInFlight(AsyncCopy copy, PyObject* host, PyObject* gpu, const Fence& stream) {
  if (!Runtime::Get().Works(Part::kSilentFaults)) return;
  on_side_stream = stream.type == Fence::kNonBlockingStream;
  HookStreamsAndReaders(copy.download || on_side_stream);
  WatchOrdering();
  if (host != nullptr) copy.host = WatchBuffer(host);
  copy.gpu = WatchBuffer(gpu);
  Runtime::Get().stream_order().Add(std::move(copy), stream);
  UpdateRaceAlerts();
}

bool CheckForRace(const Call& call) {
  UpdateRaceAlerts();
  if ((alerts & kAnyInFlight) == 0 || Inside::Active()) return true;
  try {
    Contain(Part::kSilentFaults, [&] {
      std::optional<Race> race = SuspectRace(call);
      if (race && call.hook().access != Hook::kExports) race = ConfirmRace(call, *race);
      if (race) RespondToRace(*race);
    });
    return true;
  } catch (const Interruption& interruption) {
    interruption.error.Restore();
    return false;
  }
}

void AwaitHostOperands(const Call& call) {
  if ((alerts & kAnyInFlight) == 0) return;
  ForEachOperand(call, [](PyObject* tensor, Call::Position /*position*/) {
    const Place place = PlaceOf(tensor);
    if (!place.device.is_cpu()) return;
    if (const auto copy =
            Runtime::Get().stream_order().Conflict({place.storage, Extent::All(), true}))
      AwaitCopy(*copy);
  });
}

}  // namespace devguard
