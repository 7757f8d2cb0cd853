// cpu-argument, for calls that refuse a GPU argument before they reach the dispatcher.
#include "absl/strings/match.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/tensors.h"
#include "guard/base/format.h"

namespace devguard {
namespace {

bool IsOnGpu(PyObject* object) { return IsTensor(object) && PlaceOf(object).device.is_cuda(); }

PyObject* RespondToConstructor(const Call& call, const Error& error) {
  const py::dict keywords;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (position.keyword != nullptr) keywords[position.keyword] = py::handle(argument);
  });
  const py::object device = keywords.attr("pop")("device", py::none());
  // A device that torch.device() cannot parse fails with other words.
  if (device.is_none() || !absl::StrContains(error.Text(), "legacy constructor expects"))
    return error.Restore();
  const CallFault fault{CallFault::kLegacyConstructor, {}, ParseDevice(device.ptr())};
  if (!fault.wanted.is_cuda()) return error.Restore();

  int64_t bytes = 0;
  const auto attempt = [&] {
    const py::object host =
        Checked(Call(call.hook(), call.self(), call.tuple(), keywords.ptr(), nullptr).Run());
    bytes = torch.api.describe(Unwrap(host.ptr())).bytes;
    return host.attr("to")(device);
  };
  Incident incident(Rule::kCpuArgument, error);
  incident.ObstructIfCapturing();
  return incident.Resolve(
      [&] { return error.Restore(); }, [&] { return ExplainFault(incident.stack(), fault); },
      {attempt, "Made on the CPU and moved to " + DeviceName(fault.wanted) + ".", bytes});
}

// Generator.set_state(), and so torch.set_rng_state().
PyObject* GuardRngState(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || !IsOnGpu(call.positional().front())) return result;
  return OnError([&](const Error& error) {
    const py::handle state = call.positional().front();
    Incident incident(Rule::kCpuArgument, error);
    return incident.Resolve(
        [&] { return error.Restore(); },
        [&] {
          return ExplainMixedCall(
              incident.stack(), CallWithStray("set_state", "new_state", state, Py_None, Device{}));
        },
        {[&] { return py::handle(call.self()).attr("set_state")(state.attr("cpu")()); },
         "Migrated to cpu.", torch.api.describe(Unwrap(state.ptr())).bytes});
  });
}

// torch.Tensor(data, device=...) and the typed constructors.
PyObject* GuardConstructor(const Call& call) {
  PyObject* result = call.Run();
  if (result == nullptr)
    return OnError([&](const Error& error) { return RespondToConstructor(call, error); });
  Track(call, result);
  return result;
}

PyObject* GuardPinning(const Call& call) {
  StartLedgerEarly();
  PyObject* result = call.Run();
  if (result != nullptr) Track(call, result);
  if (result != nullptr || !IsOnGpu(call.self())) return result;
  return OnError([&](const Error& error) {
    if (!error.Is(PyExc_RuntimeError) || error.passed_through_python()) return error.Restore();
    Incident incident(Rule::kCpuArgument, error);
    const CallFault fault{CallFault::kPinning, PlaceOf(call.self()).device};
    incident.ObstructIfCapturing();
    // Pinning gives new memory, and it is ready for any thread or stream when the call returns.
    const auto attempt = [&] {
      py::object copy = py::handle(call.self()).attr("clone")();
      TorchCuda().attr("current_stream")(copy.attr("device")).attr("synchronize")();
      return copy;
    };
    return incident.Resolve(
        [&] { return error.Restore(); }, [&] { return ExplainFault(incident.stack(), fault); },
        {attempt, "Copied on the GPU instead.", torch.api.describe(Unwrap(call.self())).bytes});
  });
}

void HookHostArguments() {
  HookRequired(reinterpret_cast<PyObject*>(torch.generator), "set_state", GuardRngState);
  HookRequired(TensorBaseType(), "pin_memory", GuardPinning);
  const SlotFinder constructor = [](PyTypeObject* type) {
    return reinterpret_cast<void**>(&type->tp_new);
  };
  HookSlot(torch.tensor_base, constructor, Hook::kTupleAndDict, "Tensor", GuardConstructor);
  for (const py::handle legacy : LegacyTensorTypes()) {
    HookSlot(reinterpret_cast<PyTypeObject*>(legacy.ptr()), constructor, Hook::kTupleAndDict,
             "legacy constructor", GuardConstructor);
  }
}

}  // namespace

extern constexpr Observer kCpuArgument = {.install = HookHostArguments};

}  // namespace devguard
