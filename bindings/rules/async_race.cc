// async-race: a call touches a buffer that a non_blocking copy may still be using. Needs the GIL.
#include "guard/rules/async_race.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "bindings/guard/evidence.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/preview.h"
#include "bindings/guard/tensors.h"
#include "bindings/guard/transfer_feed.h"
#include "guard/transfers/stream_order.h"

namespace devguard {

extern const Observer kAsyncRace;

namespace {

struct Race {
  AsyncCopy copy;
  Access access;
};

// A copy on the default stream can only race on the GPU while another stream is current.
bool on_side_stream = false;

void UpdateRaceInterest() {
  const unsigned pending = Runtime::Get().stream_order().pending();
  const bool on_gpu = (pending & StreamOrder::kOnSideStream) != 0 ||
                      (on_side_stream && (pending & StreamOrder::kOnDefaultStream) != 0);
  // Only a write can race with an upload.
  SetInterest(kAsyncRace, on_gpu || (pending & StreamOrder::kDownload) != 0 ? Interest::kEveryCall
                          : (pending & StreamOrder::kUpload) != 0           ? Interest::kWrites
                                                                            : Interest::kNothing);
}

PyObject* AfterStreamChange(const Call& call) {
  PyObject* result = call.Run();
  if (result == nullptr) return nullptr;
  ContainAll(Part::kSilentFaults, [] {
    on_side_stream = CurrentStream({Device::kCuda}).type == Fence::kNonBlockingStream;
    UpdateRaceInterest();
  });
  return result;
}

// These hooks are installed late, so that a program with no non-blocking copies pays nothing for
// them.
void HookStreamsAndReaders(bool needs_readers) {
  static bool hooked = false;
  if (!std::exchange(hooked, true)) HookPrivate(PrivateFunction::kSetStream, AfterStreamChange);
  if (needs_readers) HookValueReaders();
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

// A first guess from the arguments alone. It may be wrong, since the call may only take a view.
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
      race = RaceOf(torch.api.describe(Unwrap(tensor)), writes(position), gpu,
                    call.hook().accepts_any_devices);
  });
  return race;
}

// torch.save(), pickle and their kin take the storage from Python, and read it with no operator.
bool IsSerializing(const Call& call) {
  if (call.hook().name != absl::string_view("untyped_storage")) return false;
  const Stack stack = Stack::Capture();
  return absl::c_any_of(stack.frames, [](const Frame& frame) {
    PyObject* name = reinterpret_cast<PyCodeObject*>(frame.code())->co_name;
    const auto is_name = [&](const char* known) {
      return PyUnicode_CompareWithASCIIString(name, known) == 0;
    };
    return frame.kind() == CodeKind::kFramework &&
           absl::c_any_of(
               std::array{"__reduce_ex__", "__deepcopy__", "share_memory_", "reduce_tensor"},
               is_name);
  });
}

// Whether the call touches the buffer, whichever operators it runs.
bool IsCertain(const Call& call, const Race& suspected) {
  bool is_out = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    is_out |= position.keyword != nullptr && IsWritten(call, position) &&
              PlaceOf(tensor).storage == suspected.access.storage;
  });
  return is_out || call.hook().access == Hook::kExports || IsSerializing(call);
}

// Follows the call down to its first operator that touches data, and stops it there.
std::optional<Race> ConfirmRace(const Call& call, const Race& suspected) {
  std::vector<Operand> operands;
  bool is_copy = false;
  {
    const InsideGuard inside;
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
  const InsideGuard inside;
  TorchCuda().attr("synchronize")(int{copy.device.index});
}

// Throws an Interruption in strict mode.
void RespondToRace(const Race& race) {
  // A library that has been loaded meanwhile may have waited for the copy.
  CatchUpWithLibraries();
  if (!Runtime::Get().stream_order().Conflict(race.access)) return;
  Incident incident(Rule::kAsyncRace, race.copy.expression);
  incident.ObstructIfCapturing();
  if (incident.repair()) AwaitCopy(race.copy);
  Runtime::Get().stream_order().Forget(race.access.storage);
  const bool on_host_buffer = race.access.storage == race.copy.host.storage.get();
  const RaceKind kind{on_host_buffer == race.copy.download, race.access.writes,
                      race.access.stream.has_value()};
  incident.Flag(incident.repair() ? "Waited for the copy." : "", [&] {
    const Stack& stack = incident.stack();
    return ExplainRace(kind, Runtime::Get().sites().SiteOf(stack.expression),
                       CollectCopyEvidence(race.copy.expression), ExcerptBefore(stack));
  });
}

AsyncCopy::Buffer WatchBuffer(PyObject* tensor) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  if (facts.place.storage == nullptr) return {};
  torch.api.watch(facts.place.storage);
  return {{facts.place.storage, torch.api.unwatch}, facts.extent};
}

[[gnu::hot]] void WatchIfInFlight(const TensorCopy& copy) {
  const TransferEvent& event = copy.call.event;
  if (copy.call.awaited || event.host != copy.host.data ||
      !Runtime::Get().Works(Part::kSilentFaults))
    return;
  // CUDA has finished with pageable memory when the call returns, but not with the GPU's side.
  const bool pinned = torch.api.is_pinned(copy.host.data);
  const bool side_stream = event.fence.type == Fence::kNonBlockingStream;
  if (!pinned && (!side_stream || copy.download)) return;
  // An entry for the buffer lets its next upload be known as a reuse.
  if (pinned && FindOrigin(copy.host.place) == nullptr)
    origins->Insert(copy.host.place.storage).lineage.uploaded = !copy.download;

  on_side_stream = side_stream;
  HookStreamsAndReaders(copy.download || side_stream);
  WatchOrdering();
  Runtime::Get().stream_order().Add(
      {copy.caller.expression, copy.gpu, copy.download, copy.lineage.uploaded,
       pinned ? WatchBuffer(copy.host_tensor) : AsyncCopy::Buffer{}, WatchBuffer(copy.gpu_tensor)},
      event.fence);
  UpdateRaceInterest();
}

// In migrate mode, waits for a copy that the call would race with.
bool CheckForRace(Call& call) {
  if (call.hook().access == Hook::kNoData) return true;
  UpdateRaceInterest();
  if (!IsInterested(kAsyncRace) || InsideGuard::Active()) return true;
  return ContainOrRaise(Part::kSilentFaults, [&] {
    std::optional<Race> race = SuspectRace(call);
    if (race && !IsCertain(call, *race)) race = ConfirmRace(call, *race);
    if (race) RespondToRace(*race);
  });
}

void AwaitHostOperands(const Call& call) {
  if (!IsInterested(kAsyncRace)) return;
  ForEachOperand(call, [](PyObject* tensor, Call::Position /*position*/) {
    const Place place = PlaceOf(tensor);
    if (!place.device.is_cpu()) return;
    if (const auto copy =
            Runtime::Get().stream_order().Conflict({place.storage, Extent::All(), true}))
      AwaitCopy(*copy);
  });
}

}  // namespace

constexpr Observer kAsyncRace = {
    .on_copy = WatchIfInFlight, .before_repair = AwaitHostOperands, .before_call = CheckForRace};

}  // namespace devguard
