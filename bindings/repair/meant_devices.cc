#include "bindings/repair/meant_devices.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "bindings/guard/backward_passes.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/repair/stand_ins.h"

namespace devguard {
namespace {

PyObject* lent_gpu = nullptr;
PyObject* lent_unknown = nullptr;

// Autograd makes gradients where no hook sees it. They are on the device of the forward pass, for
// as long as there has been only one.
std::optional<Meant> gradients;

void NoteForwardPass(Meant meant) {
  gradients = gradients.value_or(meant) == meant ? meant : Meant::kUnknown;
}

bool IsInGraph(PyObject* tensor) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  return facts.needs_gradient && !facts.trainable_leaf;
}

Meant DeviceOfOperands(const Call& call) {
  std::optional<Meant> arrays, scalars;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    // The GPU takes CPU indices and scalars, so one tensor of its own settles the matter.
    std::optional<Meant>& so_far = PlaceOf(tensor).scalar ? scalars : arrays;
    const Meant meant = MeantDevice(tensor);
    if (so_far.value_or(Meant::kCpu) == Meant::kCpu || meant == Meant::kGpu) so_far = meant;
  });
  // Beside a CPU array, a GPU scalar can only be a number, as in host.repeat(count).
  return arrays.value_or(scalars.value_or(Meant::kCpu));
}

// For a call that names no device. `index` counts its results.
Meant UsualDevice(const Call& call, int index) {
  const absl::string_view name = call.hook().name;
  if (absl::EndsWith(name, "_sequence") && index == 1) return Meant::kCpu;  // The lengths.
  // A script may work on the parameters of its module alone.
  if (name == "__call__")
    return DeviceOfOperands(call) == Meant::kGpu ? Meant::kGpu : Meant::kUnknown;
  PyObject* first = FirstTensorArgument(call);
  const bool follows_first =
      call.hook().copies || absl::StartsWith(name, "new") || absl::EndsWith(name, "_like");
  if (follows_first && first != nullptr) return MeantDevice(first);
  // To the next two kinds, a tensor is only a size or data.
  if (name == "legacy constructor") return Meant::kCpu;
  const bool is_factory = call.hook().is_constant_factory || call.hook().copies ||
                          absl::StartsWith(name, "rand") || name == "Tensor";
  return is_factory ? default_device : DeviceOfOperands(call);
}

// autograd.grad() returns one gradient for each of its inputs.
void FollowGradients(const Call& call, PyObject* result) {
  constexpr size_t kInputs = 4;
  if (!PyTuple_Check(result) || call.positional().size() <= kInputs) return;
  const auto found = py::reinterpret_borrow<py::tuple>(result);
  size_t at = 0;
  for (const py::handle input : py::handle(call.positional()[kInputs])) {
    PyObject* gradient = found[at++].ptr();
    if (IsTensor(input.ptr()) && IsTensor(gradient))
      NoteDevice(MemoryOf(gradient), MeantDevice(input.ptr()));
  }
}

}  // namespace

void StartFollowingDevices() {
  const InsideGuard inside;
  lent_gpu = TorchModule().attr("device")("cpu").release().ptr();
  lent_unknown = TorchModule().attr("device")("cpu").release().ptr();
  for (const py::handle object : py::module_::import("gc").attr("get_objects")()) {
    if (!IsTensor(object.ptr())) continue;
    NoteDevice(MemoryOf(object.ptr()), Meant::kCpu);
    if (IsInGraph(object.ptr())) NoteForwardPass(Meant::kCpu);
  }
}

bool DevicesAreFollowed() { return lent_gpu != nullptr; }

Place MemoryOf(PyObject* tensor) {
  const Place place = PlaceOf(tensor);
  if (place.storage != nullptr || place.opaque || !place.device.is_cpu()) return place;
  const py::object inner = (InsideGuard(), python.tensor_inside(tensor));
  return inner.is_none() ? place : MemoryOf(inner.ptr());
}

Meant MeantDevice(PyObject* tensor) {
  const Place memory = MemoryOf(tensor);
  if (!memory.device.is_cpu()) return Meant::kCpu;
  if (!NotedDevice(memory) && AnyPassIsRunning() && gradients) NoteDevice(memory, *gradients);
  return NotedDevice(memory).value_or(Meant::kUnknown);
}

std::optional<Meant> NotedDevice(const Place& memory) {
  const Origin* origin = FindOrigin(memory);
  return origin != nullptr ? origin->aliasing.meant : std::nullopt;
}

void NoteDevice(const Place& memory, Meant meant, StandIn certainty) {
  if (!memory.device.is_cpu() || memory.storage == nullptr) return;
  OriginFor(memory).aliasing.meant = meant;
  meant == Meant::kGpu ? MarkAsStandIn(memory, certainty) : ClearStandIn(memory);
}

PyObject* LentDevice(Meant meant) { return meant == Meant::kGpu ? lent_gpu : lent_unknown; }

std::optional<Meant> MeaningOfDevice(PyObject* object) {
  if (object == lent_gpu) return Meant::kGpu;
  return object == lent_unknown ? std::optional(Meant::kUnknown) : std::nullopt;
}

PyObject* MovedTensor(const Call& call) {
  return call.hook().copies ? FirstTensorArgument(call) : nullptr;
}

std::optional<Meant> NamedDevice(const Call& call) {
  const absl::string_view name = call.hook().name;
  if (name == "cpu") return Meant::kCpu;
  PyObject* source = MovedTensor(call);
  std::optional<Meant> named;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (const std::optional<Meant> lent = MeaningOfDevice(argument)) {
      named = lent;
    } else if (source != nullptr && argument != source && IsTensor(argument)) {
      named = MeantDevice(argument);
    } else if (Py_IS_TYPE(argument, torch.device) || (name == "type" && PyType_Check(argument)) ||
               (PyUnicode_Check(argument) &&
                (position.keyword != nullptr ? Utf8(position.keyword) == "device"
                                             : source != nullptr))) {
      named = Meant::kCpu;
    }
  });
  return named;
}

void FollowResults(const Call& call, PyObject* result) {
  if (absl::string_view(call.hook().name) == "run_backward") return FollowGradients(call, result);
  absl::InlinedVector<void*, 4> given;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    given.push_back(MemoryOf(tensor).storage);
  });
  const std::optional<Meant> named = NamedDevice(call);
  bool extends_graph = false;
  int index = 0;
  ForEachTensor<1>(result, [&](PyObject* tensor) {
    const Place memory = MemoryOf(tensor);
    // A repair or an inner call, as under `with torch.device()`, knows better.
    if (!NotedDevice(memory) && !absl::c_linear_search(given, memory.storage))
      NoteDevice(memory, named ? *named : UsualDevice(call, index));
    ++index;
    if (!IsInGraph(tensor)) return;
    NoteForwardPass(MeantDevice(tensor));
    extends_graph = true;
  });
  if (!extends_graph) return;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    if (torch.api.describe(Unwrap(tensor)).needs_gradient) NoteForwardPass(MeantDevice(tensor));
  });
}

}  // namespace devguard
