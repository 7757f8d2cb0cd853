// async-race: a call touches a buffer that a non_blocking copy may still be using. Needs the GIL.
#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/preview.h"
#include "bindings/guard/tensors.h"
#include "bindings/guard/transfer_feed.h"
#include "guard/base/paths.h"
#include "guard/rules/messages.h"
#include "guard/transfers/stream_order.h"

namespace devguard {

extern const Observer kAsyncRace;

namespace {

struct Race {
  RacingCopy copy;
  Access access;
};

void UpdateRaceInterest() {
  const unsigned pending = Runtime::Get().stream_order().pending();
  const bool reads_race = (pending & (StreamOrder::kOnGpu | StreamOrder::kDownload)) != 0;
  // Only a write can race with an upload.
  SetInterest(kAsyncRace, reads_race                              ? Interest::kEveryCall
                          : (pending & StreamOrder::kUpload) != 0 ? Interest::kWrites
                                                                  : Interest::kNothing);
}

bool MustVouchFor(ExpressionId copy) {
  const Scope scope = CurrentScope();
  Runtime& runtime = Runtime::Get();
  return scope.mode() == Mode::kStrict && !Has(scope.allowed, Rule::kAsyncRace) &&
         !runtime.options().Suppresses(Rule::kAsyncRace, runtime.sites().SiteOf(copy).file);
}

// Neither a race nor its absence can be shown, so strict mode fails with that reason.
void LeaveUnchecked(ExpressionId copy, absl::string_view reason) {
  if (!MustVouchFor(copy)) return;
  const Site& site = Runtime::Get().sites().SiteOf(copy);
  Runtime::Get().outages().Interrupt(
      Part::kSilentFaults,
      absl::StrCat("the non_blocking copy at ", FileAndLine(site.file, site.line), " ", reason,
                   ". Wait for it with torch.cuda.synchronize(), or allow async-race."));
}

void NoteCurrentStream(const Fence& stream) {
  Runtime::Get().stream_order().SetCurrentStream(__builtin_thread_pointer(), stream);
}

PyObject* AfterStreamChange(const Call& call) {
  PyObject* result = call.Run();
  if (result == nullptr) return nullptr;
  ContainAll(Part::kSilentFaults, [] {
    NoteCurrentStream(CurrentStream({Device::kCuda}));
    if ((Runtime::Get().stream_order().pending() & StreamOrder::kOnGpu) != 0) HookValueReaders();
    UpdateRaceInterest();
  });
  return result;
}

// TorchScript, vmap and grad run their operators out of sight. Handing them a tensor counts as
// reading it, but whether they write to it is unknown.
bool BeforeHiddenOperators(const Call& call) {
  const StreamOrder& order = Runtime::Get().stream_order();
  if ((order.pending() & StreamOrder::kUpload) == 0 || InsideGuard::Active()) return true;
  ContainAll(Part::kSilentFaults, [&] {
    ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
      const TensorFacts facts = torch.api.describe(Unwrap(tensor));
      if (!facts.place.device.is_cpu()) return;
      const auto copy = order.Conflict({facts.place.storage, facts.extent, true});
      if (copy && !copy->on_result)
        LeaveUnchecked(copy->expression,
                       "was still reading a tensor that went into TorchScript, vmap or grad, where "
                       "a write to it is not seen");
    });
  });
  return true;
}

// These hooks are installed late, so that a program with no non-blocking copies pays nothing for
// them.
void HookStreamsAndReaders(bool needs_readers) {
  static bool hooked = false;
  if (needs_readers) HookValueReaders();
  if (std::exchange(hooked, true)) return;
  HookPrivate(PrivateFunction::kSetStream, AfterStreamChange);
  const Interceptor run = [](const Call& call) { return call.Run(); };
  for (Hook* hook : HookPrivate(PrivateFunction::kExportTensor, run)) hook->access = Hook::kExports;
  std::vector<Hook*> hiding = HookPrivate(PrivateFunction::kWrapForTransform, run);
  for (const py::object& type : ScriptCallableTypes())
    hiding.push_back(&HookRequired(type, "__call__", run));
  for (Hook* hook : hiding) {
    hook->access = Hook::kExports;
    hook->before = BeforeHiddenOperators;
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
  const std::optional<RacingCopy> copy = order.Conflict(access);
  return copy ? std::optional(Race{*copy, access}) : std::nullopt;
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

void AwaitCopy(const RacingCopy& copy) {
  const InsideGuard inside;
  TorchCuda().attr("synchronize")(int{copy.device.index});
}

// Throws an Interruption in strict mode.
void RespondToRace(const Race& race) {
  // A library that has been loaded meanwhile may have waited for the copy.
  CatchUpWithLibraries();
  const std::optional<RacingCopy> copy = Runtime::Get().stream_order().Conflict(race.access);
  if (!copy) return;
  if (copy->is_doubtful)
    return LeaveUnchecked(copy->expression,
                          "may have been waited for in a way that devguard cannot see");
  Incident incident(Rule::kAsyncRace, race.copy.expression);
  incident.ObstructIfCapturing();
  if (incident.repair()) AwaitCopy(race.copy);
  Runtime::Get().stream_order().Forget(race.access.storage);
  const RaceKind kind{race.copy.on_result, race.access.writes, race.access.stream.has_value()};
  incident.Flag(incident.repair() ? "Waited for the copy." : "", [&] {
    const Stack& stack = incident.stack();
    return ExplainRace(kind, Runtime::Get().sites().SiteOf(stack.expression),
                       FindCure("async_race", stack, [&] {
                         return py::dict("copy"_a = SpanOf(race.copy.expression),
                                         "from_stream"_a = kind.from_stream);
                       }));
  });
}

AsyncCopy::Buffer WatchBuffer(PyObject* tensor) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  if (facts.place.storage == nullptr) return {};
  torch.api.watch(facts.place.storage);
  return {{facts.place.storage, torch.api.unwatch}, facts.extent};
}

bool IsDead(void* storage) {
  torch.api.watch(storage);
  if (torch.api.unwatch_if_dead(storage)) return true;
  torch.api.unwatch(storage);
  return false;
}

// numpy reads and writes pinned memory without a call of torch.
[[gnu::cold]] void LookForArrays(const TensorCopy& copy) {
  // With no alias yet, the source alone decides, so one look is enough.
  static auto* const looked_at = new absl::flat_hash_set<ExpressionId>;
  if (copy.host.sole_owner && looked_at->contains(copy.caller.expression)) return;
  const InsideGuard inside;
  py::list frames;
  for (const Frame& frame : Stack::Capture().frames) {
    if (frame.kind() == CodeKind::kUser) frames.append(ToPython(frame));
  }
  const auto begin = reinterpret_cast<uintptr_t>(copy.host.data);
  const int line = python.array_use_before_wait(
      frames, begin, begin + copy.host.extent.end - copy.host.extent.begin, copy.download);
  if (line == 0) return static_cast<void>(looked_at->insert(copy.caller.expression));
  LeaveUnchecked(copy.caller.expression,
                 absl::StrCat("shares its buffer with a numpy array, which line ", line,
                              " may use before the copy has ended"));
}

[[gnu::hot]] void WatchIfInFlight(const TensorCopy& copy) {
  const TransferEvent& event = copy.call.event;
  if (copy.call.awaited || event.host != copy.host.data ||
      !Runtime::Get().Works(Part::kSilentFaults))
    return;
  // CUDA has finished with pageable memory when the call returns, but not with the GPU's side.
  const bool pinned = torch.api.is_pinned(copy.host.data);
  const bool side_stream = event.fence.type == Fence::kNonBlockingStream;
  const bool must_vouch = MustVouchFor(copy.caller.expression);
  // A pageable upload on the default stream is too common to watch, except in strict mode.
  if (!pinned && (copy.download || !(side_stream || must_vouch))) return;
  // An entry for the buffer lets its next upload be known as a reuse.
  if (pinned && FindOrigin(copy.host.place) == nullptr)
    origins->Insert(copy.host.place.storage).lineage.uploaded = !copy.download;

  if (side_stream) NoteCurrentStream(event.fence);
  HookStreamsAndReaders(copy.download || side_stream);
  WatchOrdering();
  const bool has_all = Runtime::Get().stream_order().Add(
      {copy.caller.expression, copy.gpu, copy.download, copy.lineage.uploaded,
       pinned ? WatchBuffer(copy.host_tensor) : AsyncCopy::Buffer{}, WatchBuffer(copy.gpu_tensor)},
      event.fence, IsDead);
  UpdateRaceInterest();
  if (!has_all)
    LeaveUnchecked(copy.caller.expression, "is one of too many in flight for one tensor");
  if (pinned && must_vouch) [[unlikely]]
    ContainAll(Part::kSilentFaults, [&] { LookForArrays(copy); });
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
