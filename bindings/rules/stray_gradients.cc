// mixed-devices, for gradients. A refused backward pass has already accumulated some gradients
// and cannot be repeated, so each of these is put right before autograd sees it.
#include <array>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "bindings/guard/backward_passes.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/ties.h"
#include "guard/base/format.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

struct StrayGradient {
  size_t index;
  Device destination;
};

// Scalars do not count, because autograd moves them itself.
bool IsMisplaced(PyObject* gradient, Device wanted) {
  if (!IsTensor(gradient)) return false;
  const Place place = PlaceOf(gradient);
  const auto is_plain = [](Device device) { return device.is_cpu() || device.is_cuda(); };
  return place.device != wanted && !place.scalar && !place.opaque && is_plain(place.device) &&
         is_plain(wanted);
}

// The function that was given the gradients, and its name for them.
struct Recipient {
  const char* function;
  const char* argument;
};
constexpr Recipient kBackward{"backward", "gradient"};
constexpr Recipient kGrad{"autograd.grad", "grad_outputs"};

// Both end in run_backward(), where only autograd.grad() passes accumulate_grad=False.
Recipient RecipientOf(const Call& call) {
  Recipient recipient = kBackward;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (argument == Py_False && position.keyword != nullptr &&
        PyUnicode_CompareWithASCIIString(position.keyword, "accumulate_grad") == 0)
      recipient = kGrad;
  });
  return recipient;
}

// Returns the gradients, moved if the policy allows. If not, `pass` keeps the hint.
py::tuple PutInPlace(const py::tuple& gradients, const std::vector<StrayGradient>& strays,
                     Recipient recipient, BackwardPass& pass) {
  Incident incident(Rule::kMixedDevices, PyExc_RuntimeError, Stack::Capture(pass.caller));
  const auto explain = [&] {
    const py::object stray = gradients[strays.front().index];
    return ExplainMixedCall(incident.stack(),
                            CallWithStray(recipient.function, recipient.argument, stray, Py_True,
                                          strays.front().destination));
  };
  incident.ObstructIfCapturing();
  if (!incident.repair()) {
    pass.refusal = std::make_unique<Explanation>(explain());
    return gradients;
  }
  incident.PrepareRepair(explain);
  const py::list moved(gradients);
  int64_t bytes = 0;
  for (const auto& [index, destination] : strays) {
    bytes += torch.api.describe(Unwrap(gradients[index].ptr())).bytes;
    try {
      moved[index] = gradients[index].attr("to")(DeviceName(destination));
    } catch (py::error_already_set& failure) {
      failure.restore();
      throw Interruption(Error::Take());
    }
  }
  incident.Repaired("Migrated to " + DeviceName(strays.front().destination) + ".", bytes);
  return py::tuple(moved);
}

// run_backward(outputs, gradients, ...)
std::vector<StrayGradient> StrayRootGradients(absl::Span<PyObject* const> arguments) {
  std::vector<StrayGradient> strays;
  if (arguments.size() < 2 || !PyTuple_Check(arguments[0]) || !PyTuple_Check(arguments[1]))
    return strays;
  for (Py_ssize_t i = 0;
       i < std::min(PyTuple_GET_SIZE(arguments[0]), PyTuple_GET_SIZE(arguments[1])); ++i) {
    PyObject* output = PyTuple_GET_ITEM(arguments[0], i);
    if (IsTensor(output) && !PlaceOf(output).opaque &&
        IsMisplaced(PyTuple_GET_ITEM(arguments[1], i), PlaceOf(output).device)) {
      strays.push_back({static_cast<size_t>(i), PlaceOf(output).device});
    }
  }
  return strays;
}

// As for loss.backward().
[[gnu::always_inline]] inline bool HasOneRootInPlace(absl::Span<PyObject* const> arguments) {
  const auto only_tensor = [](PyObject* tuple) {
    return PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == 1 &&
           Py_IS_TYPE(PyTuple_GET_ITEM(tuple, 0), torch.tensor);
  };
  return arguments.size() >= 2 && only_tensor(arguments[0]) && only_tensor(arguments[1]) &&
         DeviceOf(PyTuple_GET_ITEM(arguments[0], 0)) == DeviceOf(PyTuple_GET_ITEM(arguments[1], 0));
}

[[gnu::noinline]] PyObject* RunWithRootsInPlace(const Call& call, BackwardPass& pass) {
  const std::vector<StrayGradient> strays = StrayRootGradients(call.positional());
  if (strays.empty()) return call.Run();
  PyObject* arguments = SlowPath(
      [&] {
        const py::list placed(py::reinterpret_borrow<py::object>(call.tuple()));
        placed[1] = PutInPlace(placed[1], strays, RecipientOf(call), pass);
        return py::tuple(placed).release().ptr();
      },
      [&] { return Py_NewRef(call.tuple()); });
  PyObject* result = arguments == nullptr ? nullptr : call.With(arguments).Run();
  Py_XDECREF(arguments);
  return result;
}

std::vector<StrayGradient> StrayResults(py::handle context, const py::tuple& gradients) {
  std::vector<Device> wanted(gradients.size());
  wanted.resize(std::min(wanted.size(), torch.api.gradient_devices(wanted.data(), wanted.size())));
  // Each input that needs a gradient has one of the node's edges, in the same order.
  const py::tuple needed = context.attr("needs_input_grad");
  std::vector<StrayGradient> strays;
  for (size_t i = 0, edge = 0;
       i < std::min(needed.size(), gradients.size()) && edge < wanted.size(); ++i) {
    if (needed[i].ptr() != Py_True) continue;
    if (IsMisplaced(gradients[i].ptr(), wanted[edge])) strays.push_back({i, wanted[edge]});
    ++edge;
  }
  return strays;
}

// True for correct code on one device, which then pays for nothing more.
bool AllOnOneDevice(PyObject* gradients) {
  std::array<Device, 16> wanted;
  const size_t count = torch.api.gradient_devices(wanted.data(), wanted.size());
  bool same = count <= wanted.size() && std::count(wanted.begin(), wanted.begin() + count,
                                                   wanted[0]) == static_cast<ptrdiff_t>(count);
  ForEachTensor<1>(gradients,
                   [&](PyObject* gradient) { same &= PlaceOf(gradient).device == wanted[0]; });
  return same || count == 0;
}

// `original` is a method of BackwardCFunction, and the first argument the context.
PyObject* CheckedBackward(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                          PyObject* names) {
  PyObject* result = PyObject_Vectorcall(original, arguments, count, names);
  if (result == nullptr || AllOnOneDevice(result)) return result;
  const PassReader reader;
  if (reader.pass() == nullptr) return result;
  BackwardPass& pass = *reader.pass();
  PyObject* checked = SlowPath(
      [&] {
        const py::tuple gradients = PyTuple_Check(result)
                                        ? py::reinterpret_borrow<py::tuple>(result)
                                        : py::tuple(py::make_tuple(py::handle(result)));
        const std::vector<StrayGradient> strays = StrayResults(arguments[0], gradients);
        return strays.empty() ? Py_NewRef(result)
                              : PutInPlace(gradients, strays, kBackward, pass).release().ptr();
      },
      [&] { return Py_NewRef(result); });
  Py_DECREF(result);
  return checked;
}

[[gnu::noinline]] PyObject* RaiseWith(const Explanation& refusal) {
  return OnError([&](const Error& error) {
    Incident incident(Rule::kMixedDevices, error);
    if (incident.repair()) incident.Obstruct(Obstacle::kUnrepeatable);
    return incident.Raise(error, [&] { return refusal; });
  });
}

// The engine's run_backward(). It also lends the caller's line and scope to autograd's threads.
[[gnu::hot]] PyObject* GuardBackward(const Call& call) {
  // Reentrant checkpoints run passes inside the pass, and those begin no step.
  if (!AnyPassIsRunning() || !torch.api.in_backward()) step_counter.OnBackward();
  if (Runtime::Get().options().timeline_steps) [[unlikely]]
    FollowTimelineSteps();
  if (!NotifyBeforeBackward(call)) [[unlikely]]
    return nullptr;
  BackwardPass pass;
  BeginPass(pass);
  PyObject* result = [&] {
    const absl::Cleanup end = [&] { EndPass(pass); };
    return HasOneRootInPlace(call.positional()) ? call.Run() : RunWithRootsInPlace(call, pass);
  }();
  if (result != nullptr || !pass.refusal) [[likely]]
    return result;
  return RaiseWith(*pass.refusal);
}

// The setter of Tensor.grad.
PyObject* GuardGradAssignment(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || call.positional().empty() || !IsTensor(call.positional().front()))
    return result;
  const Device wanted = PlaceOf(call.self()).device;
  const TensorFacts given = torch.api.describe(Unwrap(call.positional().front()));
  if (given.place.device == wanted || (!wanted.is_cuda() && !given.place.device.is_cuda()))
    return nullptr;
  return OnError([&](const Error& error) {
    if (error.passed_through_python() || given.place.opaque) return error.Restore();
    const auto gradient = py::reinterpret_borrow<py::object>(call.positional().front());
    Incident incident(Rule::kMixedDevices, error);
    if (wanted.type == Device::kMeta || given.place.device.type == Device::kMeta)
      incident.Obstruct(Obstacle::kHoldsNoData);
    else
      incident.Obstruct(TieObstacle(gradient.ptr(), py::getattr(call.self(), "grad").ptr()));
    incident.ObstructIfCapturing();
    const auto attempt = [&] {
      const py::object copy = gradient.attr("to")(DeviceName(wanted));
      py::object assigned = Checked(call.RunWithFirst(copy.ptr()));
      TieTensors(gradient.ptr(), copy.ptr());
      return assigned;
    };
    return incident.Resolve([&] { return error.Restore(); },
                            [&] {
                              return ExplainMixedCall(
                                  incident.stack(),
                                  CallWithStray("grad", "grad", gradient, call.self(), wanted));
                            },
                            {attempt, "Migrated to " + DeviceName(wanted) + ".", given.bytes});
  });
}

// Checks what each custom autograd.Function returns from its backward. Needs the GIL.
void WatchCustomFunctions() {
  static PyMethodDef definition = {
      "apply", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(CheckedBackward)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  const py::object type = CustomBackwardType();
  for (const char* name : {"apply", "apply_boxed"}) {
    if (!py::hasattr(type, name)) continue;
    const py::object function =
        Checked(PyCFunction_New(&definition, py::object(type.attr(name)).ptr()));
    type.attr(name) = Checked(PyInstanceMethod_New(function.ptr()));
  }
}

void HookGradients() {
  HookPrivate(PrivateFunction::kRunBackward, GuardBackward);
  for (PyGetSetDef* property : GradProperties())
    HookPointer(reinterpret_cast<void**>(&property->set), Hook::kSetter, "grad",
                GuardGradAssignment)
        .only_on_failure = true;
  WatchCustomFunctions();
}

}  // namespace

extern constexpr Observer kStrayGradients = {.install = HookGradients};

}  // namespace devguard
