// missing-device, on a machine that has no GPU at all: the CPU stands in for it. Needs the GIL.
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/repair/device_answers.h"
#include "bindings/repair/stand_ins.h"

namespace devguard {

extern const Observer kNoGpu;

namespace {

// All lines share it, so there is one warning. _devguard/fix/plans.py knows it too.
constexpr char kNoGpuCause[] = "no GPU";

// Not before the first stand-in, so that a correct program does not pay for the hooks.
void StandInFor(const Place& place, StandIn certainty) {
  cpu_stands_in_for_gpu = true;
  MarkAsStandIn(place, certainty);
  if (!IsStandIn(place)) return;
  HookDeviceQuestions();
  SetInterest(kNoGpu, Interest::kEveryCall);
}

PyObject* RunWithoutGpu(Incident& incident, absl::FunctionRef<PyObject*()> refusal,
                        absl::FunctionRef<py::object()> attempt) {
  // The program has only got this far because the CPU stood in. A handler that skips a batch when
  // memory runs out would now skip them all, and leave a wrong result.
  const Stack& stack = incident.stack();
  if (cpu_stands_in_for_gpu && incident.is_under_handler() && stack.to_site > 0 &&
      !(InsideGuard(), python.is_gpu_probe(ToPython(stack), stack.to_site - 1)))
    incident.DisregardHandlers();
  const auto explain = [&] {
    Explanation explanation = FindCure("no_gpu", stack, [] {
                                return py::dict();
                              }).Below("This line asks for a GPU, and this process has none.");
    explanation.cause = kNoGpuCause;
    return explanation;
  };
  const auto run = [&] { return cpu_stands_in_for_gpu = true, attempt(); };
  return incident.Resolve(refusal, explain,
                          {run, "Used the CPU, here and wherever else a GPU is asked for.", 0});
}

// Spares other errors the call into Python.
bool MayBeAboutGpu(const Error& error) {
  if (!error.Is(PyExc_RuntimeError) && !error.Is(PyExc_AssertionError) &&
      !error.Is(PyExc_TypeError))
    return false;
  const std::string text = absl::AsciiStrToLower(error.Text());
  return std::ranges::any_of(
      std::initializer_list<absl::string_view>{"cuda", "nvidia", "accelerator", "pin"},
      [&](absl::string_view word) { return absl::StrContains(text, word); });
}

// A move to a GPU makes new memory, unless the tensor is there already. So does pinning.
py::object AsIfMoved(const Call& call, py::object result, bool is_pinned) {
  if (!IsTensor(result.ptr())) return result;
  const Place place = PlaceOf(result.ptr());
  bool is_shared = torch.api.sharing(Unwrap(result.ptr())).is_foreign;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    is_shared |= (tensor == result.ptr() ||
                  (place.storage != nullptr && PlaceOf(tensor).storage == place.storage)) &&
                 position.keyword == nullptr;
  });
  if (is_shared && !IsStandIn(place)) result = (InsideGuard(), result.attr("clone")());
  Track(call, result.ptr());
  if (!is_pinned) StandInFor(PlaceOf(result.ptr()), StandIn::kCertain);
  return result;
}

bool default_type_is_gpus = false;

// kUsual is where the operands are, which tracking has noted already.
enum class Destination : uint8_t { kUsual, kCpu, kGpu };

// For a call that has needed no repair.
Destination DestinationOf(const Call& call) {
  PyObject* source = nullptr;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    if (source == nullptr) source = tensor;
  });
  bool names_gpu = call.hook().copies && AsksForStandInsDevice(call, source);
  bool names_device = call.hook().copies && source != nullptr && AsksForRealDevice(call, source);
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    names_gpu |= argument == LentDevice();
    names_device |=
        position.keyword != nullptr && argument != Py_None && Utf8(position.keyword) == "device";
  });
  if (names_gpu || names_device) return names_gpu ? Destination::kGpu : Destination::kCpu;
  // To these, a tensor is only a size or data.
  const absl::string_view name = call.hook().name;
  if (name == "legacy constructor") return Destination::kCpu;
  if (absl::StartsWith(name, "new") && source != nullptr)
    return IsStandIn(PlaceOf(source)) ? Destination::kGpu : Destination::kCpu;
  const bool is_factory = (call.hook().is_constant_factory || absl::StartsWith(name, "rand") ||
                           absl::EqualsIgnoreCase(name, "tensor") || name == "as_tensor") &&
                          !absl::EndsWith(name, "_like") &&
                          !(call.hook().copies && source != nullptr);
  if (is_factory && default_type_is_gpus) return Destination::kGpu;
  // Without operands, a mark comes from `with torch.device()`.
  return is_factory && source != nullptr ? Destination::kCpu : Destination::kUsual;
}

// The call's result if torch's own would be wrong for a stand-in, or else null.
py::object Replacement(const Call& call) {
  const absl::string_view name = call.hook().name;
  const bool is_method = call.self() != nullptr && IsTensor(call.self());
  PyObject* subject = call.positional().empty() ? Py_None : call.positional().front();
  if (is_method) subject = call.self();
  if (name == "get_device" && SeemsOnGpu(subject)) return py::int_(0);
  if (name == "type" && SeemsOnGpu(subject)) {
    int arguments = 0;
    call.ForEachArgument([&](PyObject* /*argument*/, Call::Position /*position*/) { ++arguments; });
    if (arguments == 1) return Checked(call.Run()).attr("replace")("torch.", "torch.cuda.");
  }
  // Module.to() would otherwise go on with a new object for the device.
  if (name == "_parse_to" && AsksForStandInsDevice(call, nullptr)) {
    const py::list parsed(Checked(call.Run()));
    parsed[0] = py::getattr(subject, "device", LentDevice() != nullptr ? LentDevice() : Py_None);
    return py::tuple(parsed);
  }
  // deepcopy() gives new memory to an empty tensor.
  if (name == "set_" && is_method && IsStandIn(PlaceOf(subject))) {
    py::object result = Checked(call.Run());
    MarkAsStandIn(PlaceOf(subject), StandIn::kLikely);
    return result;
  }
  if (call.hook().copies && IsArrayOrMap(subject) && DestinationOf(call) == Destination::kGpu)
    return AsIfMoved(call, Checked(call.Run()), false);
  return {};
}

bool BeforeCall(Call& call) {
  if (InsideGuard::Active() || call.finished()) return true;
  try {
    if (py::object result = Replacement(call)) call.Finished(result.release().ptr());
  } catch (py::error_already_set& failure) {
    failure.restore();
    call.Finished(nullptr);
  }
  return true;
}

// The answers are only as right as the marks, which tracking takes from the operands alone.
void CorrectMarks(const Call& call, PyObject* result) {
  // autograd.grad() returns one gradient for each of its inputs.
  constexpr size_t kInputs = 4;
  if (absl::string_view(call.hook().name) == "run_backward" && PyTuple_Check(result) &&
      call.positional().size() > kInputs) {
    const auto gradients = py::reinterpret_borrow<py::tuple>(result);
    size_t at = 0;
    for (const py::handle input : py::handle(call.positional()[kInputs])) {
      PyObject* gradient = gradients[at++].ptr();
      if (IsTensor(input.ptr()) && IsTensor(gradient) && IsStandIn(PlaceOf(input.ptr())))
        MarkAsStandIn(PlaceOf(gradient), StandIn::kLikely);
    }
  }
  if (!IsTensor(result)) return;
  const Place place = PlaceOf(result);
  bool is_new = true;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    is_new &= PlaceOf(tensor).storage != place.storage;
  });
  const Origin* origin = FindOrigin(place);
  if (!is_new || (origin != nullptr && origin->aliasing.stand_in == StandIn::kCertain)) return;
  const Destination destination = DestinationOf(call);
  if (destination == Destination::kGpu) MarkAsStandIn(place, StandIn::kLikely);
  if (destination == Destination::kCpu) ClearStandIn(place);
}

bool AfterCall(const Call& call, PyObject* result) {
  return InsideGuard::Active() ||
         ContainOrRaise(Part::kOrigins, [&] { CorrectMarks(call, result); });
}

PyObject* RespondToGpuCall(const Call& call, const Error& error) {
  if (error.has_notes() || !MayBeAboutGpu(error)) return error.Restore();
  py::list arguments;
  py::dict keywords;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (position.keyword != nullptr) {
      keywords[position.keyword] = py::handle(argument);
    } else if (position.index != Call::Position::kSelf) {
      arguments.append(py::handle(argument));
    }
  });
  const py::handle self = call.self() != nullptr ? call.self() : Py_None;
  const py::object plan =
      (InsideGuard(), python.call_on_cpu(call.hook().name, self, arguments, keywords));
  if (plan.is_none()) return error.Restore();
  Incident incident(Rule::kMissingDevice, error);
  return RunWithoutGpu(
      incident, [&] { return error.Restore(); },
      [&] {
        const py::object function = plan.attr("function"), given = plan.attr("arguments"),
                         named = plan.attr("keywords");
        // Python has no name for the very function that was called, as with torch.ops.
        Call again(call.hook(), call.self(), given.ptr(), named.ptr(), nullptr);
        py::object result =
            (Unguarded(),
             Checked(function.is_none() ? again.Run()
                                        : PyObject_Call(function.ptr(), given.ptr(), named.ptr())));
        return AsIfMoved(call, std::move(result), plan.attr("only_pins").cast<bool>());
      });
}

PyObject* RescueGpuCall(const Call& call) {
  if (Runtime::Get().simulated() || call.hook().convention != Hook::kTupleAndDict) return nullptr;
  return OnError([&](const Error& error) { return RespondToGpuCall(call, error); });
}

void BindNoGpu(py::module_& module) {
  // For the functions that torch has in Python.
  module.def("respond_without_gpu",
             [](py::handle error_type, py::handle refuse, py::handle attempt) {
               const auto refusal = [&] { return PyObject_CallNoArgs(refuse.ptr()); };
               return Checked(SlowPath(
                   [&] {
                     Incident incident(Rule::kMissingDevice, error_type.ptr());
                     return RunWithoutGpu(incident, refusal, [&] { return attempt(); });
                   },
                   refusal));
             });
  module.def("stand_in_for_gpu", [](py::handle storage) {
    StandInFor({.storage = StorageImplOf(storage), .device = Device{}}, StandIn::kCertain);
  });
  module.def("note_default_type", [](bool is_gpus) { default_type_is_gpus = is_gpus; });
}

void HookGenerators() {
  HookPointer(reinterpret_cast<void**>(&torch.generator->tp_new), Hook::kTupleAndDict, "Generator",
              [](const Call& call) { return call.Run(); })
      .only_on_failure = true;
}

}  // namespace

constexpr Observer kNoGpu = {.bind = BindNoGpu,
                             .install = HookGenerators,
                             .rescue = RescueGpuCall,
                             .before_call = BeforeCall,
                             .after_call = AfterCall};

}  // namespace devguard
