// missing-device, on a machine that has no GPU at all: the CPU stands in for it. Needs the GIL.
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/repair/device_answers.h"
#include "bindings/repair/meant_devices.h"
#include "bindings/repair/meant_moves.h"

namespace devguard {

extern const Observer kNoGpu;

namespace {

// All lines share it, so there is one warning. _devguard/fix/plans.py knows it too.
constexpr char kNoGpuCause[] = "no GPU";

bool cpu_stands_in_for_gpu = false;

// Not before the first stand-in, so that a correct program does not pay for the hooks.
void FollowDevices() {
  cpu_stands_in_for_gpu = true;
  if (DevicesAreFollowed()) return;
  StartFollowingDevices();
  HookDeviceQuestions();
  (InsideGuard(), python.follow_meant_devices());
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

// A script cannot be told anything but the truth, and its moves make no copy.
void CheckScript(const Call& call) {
  PyObject* script = call.positional().front();
  bool is_for_cpu = !py::hasattr(script, "owner");  // A method has the module's parameters too.
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    is_for_cpu &= MeantDevice(tensor) == Meant::kCpu;
  });
  if (!is_for_cpu) (InsideGuard(), python.check_script(script));
}

// The call's result if torch's own would be wrong for a stand-in, or else null.
py::object Replacement(const Call& call) {
  const absl::string_view name = call.hook().name;
  const bool is_method = call.self() != nullptr && IsTensor(call.self());
  PyObject* subject = call.positional().empty() ? Py_None : call.positional().front();
  if (is_method) subject = call.self();
  if (name == "get_device" && SeemsOnGpu(subject)) return py::int_(0);
  if (is_method && (name == "is_pinned" || name == "pin_memory")) {
    const Origin* origin = FindOrigin(MemoryOf(subject));
    if (origin != nullptr && origin->aliasing.is_meant_pinned)
      return py::reinterpret_borrow<py::object>(name == "is_pinned" ? Py_True : subject);
  }
  if (name == "type") {
    int arguments = 0;
    call.ForEachArgument([&](PyObject* /*argument*/, Call::Position /*position*/) { ++arguments; });
    if (arguments == 1 && SeemsOnGpu(subject))
      return Checked(call.Run()).attr("replace")("torch.", "torch.cuda.");
  }
  // isinstance(x, torch.cuda.FloatTensor) goes by x.type().
  if (name == "__instancecheck__" && IsTensor(subject) && SeemsOnGpu(subject)) {
    const py::str legacy = py::str("{0.__module__}.{0.__name__}").format(py::handle(call.self()));
    return py::bool_(legacy.equal(py::handle(subject).attr("type")()));
  }
  // Module.to() would otherwise go on with a new object for the device.
  if (name == "_parse_to") {
    const Meant meant =
        IsTensor(subject) ? MeantDevice(subject) : NamedDevice(call).value_or(Meant::kCpu);
    const py::list parsed(Checked(call.Run()));
    if (meant != Meant::kCpu) parsed[0] = py::handle(LentDevice(meant));
    return py::tuple(parsed);
  }
  // deepcopy() and loading give new memory to an empty tensor, which has to be on its device.
  if (name == "set_" && is_method) {
    const Meant meant = MeantDevice(subject);
    py::object result = Checked(call.Run());
    if (!NotedDevice(MemoryOf(subject))) NoteDevice(MemoryOf(subject), meant);
    return result;
  }
  if (name == "__call__" && subject != Py_None) CheckScript(call);
  const std::optional<Meant> named = call.hook().copies ? NamedDevice(call) : std::nullopt;
  if (named) return AsIfMoved(call, Checked(call.Run()), *named);
  if (call.hook().copies && IsArrayOrMap(subject) && default_device == Meant::kGpu)
    return AsIfMoved(call, Checked(call.Run()), Meant::kGpu);
  return {};
}

bool BeforeCall(Call& call) {
  if (InsideGuard::Active() || call.finished()) return true;
  try {
    CheckWritesToUnsureCopies(call);
    if (py::object result = Replacement(call)) call.Finished(result.release().ptr());
  } catch (py::error_already_set& failure) {
    failure.restore();
    call.Finished(nullptr);
  }
  return true;
}

bool AfterCall(const Call& call, PyObject* result) {
  return InsideGuard::Active() ||
         ContainOrRaise(Part::kOrigins, [&] { FollowResults(call, result); });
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
        FollowDevices();
        // Python has no name for the very function that was called, as with torch.ops.
        Call again(call.hook(), call.self(), given.ptr(), named.ptr(), nullptr);
        py::object result =
            (Unguarded(),
             Checked(function.is_none() ? again.Run()
                                        : PyObject_Call(function.ptr(), given.ptr(), named.ptr())));
        if (!plan.attr("only_pins").cast<bool>())
          return AsIfMoved(call, std::move(result), Meant::kGpu);
        Track(call, result.ptr());
        if (const Place memory = MemoryOf(result.ptr()); memory.storage != nullptr)
          OriginFor(memory).aliasing.is_meant_pinned = true;
        return result;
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
  py::enum_<Meant>(module, "Meant")
      .value("UNKNOWN", Meant::kUnknown)
      .value("CPU", Meant::kCpu)
      .value("GPU", Meant::kGpu);
  module.def("meant_device", [](py::handle storage) {
    return NotedDevice({.storage = StorageImplOf(storage)}).value_or(Meant::kUnknown);
  });
  module.def("meaning_of_device", [](py::handle device) { return MeaningOfDevice(device.ptr()); });
  module.def("note_meant_device", [](py::handle storage, Meant meant) {
    // It may have been sent to a process that devguard does not guard.
    if (!torch.loaded()) return;
    FollowDevices();
    NoteDevice({.storage = StorageImplOf(storage)}, meant, StandIn::kCertain);
  });
  module.def("note_default_device", [](Meant meant) {
    default_device = meant;
    if (meant == Meant::kGpu) FollowDevices();
  });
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
