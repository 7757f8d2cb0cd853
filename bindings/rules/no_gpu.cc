// missing-device, on a machine that has no GPU at all: the CPU stands in for it. Needs the GIL.
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/repair/stand_ins.h"

namespace devguard {
namespace {

// All lines share it, so there is one warning. _devguard/fix/plans.py knows it too.
constexpr char kNoGpuCause[] = "no GPU";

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
  if (!is_pinned) MarkAsStandIn(PlaceOf(result.ptr()), StandIn::kCertain);
  return result;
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
}

void HookGenerators() {
  HookPointer(reinterpret_cast<void**>(&torch.generator->tp_new), Hook::kTupleAndDict, "Generator",
              [](const Call& call) { return call.Run(); })
      .only_on_failure = true;
}

}  // namespace

extern constexpr Observer kNoGpu = {
    .bind = BindNoGpu, .install = HookGenerators, .rescue = RescueGpuCall};

}  // namespace devguard
