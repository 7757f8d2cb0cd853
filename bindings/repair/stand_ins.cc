#include "bindings/repair/stand_ins.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/origin_lookup.h"

namespace devguard {
namespace {

// What memory stands in for: one of these, or the ordinal of an absent GPU, which is never 0.
constexpr int kItself = 0;
constexpr int kAnyGpu = -1;

int StandsInFor(const Place& place) {
  const Origin* origin = FindOrigin(place);
  if (origin == nullptr) return kItself;
  if (origin->absent_gpu > 0) return origin->absent_gpu;
  return origin->aliasing.stand_in != StandIn::kNo ? kAnyGpu : kItself;
}

// The .device of all stand-ins of one kind is one object, by which it is recognised as an argument.
absl::flat_hash_map<int, py::object>& LentDevices() {
  static auto* const devices = new absl::flat_hash_map<int, py::object>;
  return *devices;
}

// What the device of this tensor, or this device object, stands in for.
int MeaningOf(PyObject* argument) {
  if (IsTensor(argument)) return StandsInFor(PlaceOf(argument));
  for (const auto& [meaning, device] : LentDevices()) {
    if (device.ptr() == argument) return meaning;
  }
  return kItself;
}

getter stock_device = nullptr;
getter stock_gradient = nullptr;

PyObject* LendDevice(PyObject* tensor, void* closure) {
  PyObject* device = stock_device(tensor, closure);
  if (device == nullptr || !Py_IS_TYPE(device, torch.device)) return device;
  ContainAll(Part::kOrigins, [&] {
    const int meaning = StandsInFor(PlaceOf(tensor));
    if (meaning == kItself) return;
    py::object& lent = LentDevices()[meaning];
    if (!lent || !lent.equal(py::handle(device))) lent = py::reinterpret_borrow<py::object>(device);
    Py_SETREF(device, lent.inc_ref().ptr());
  });
  return device;
}

// Autograd makes gradients where no hook sees it.
PyObject* MarkGradient(PyObject* tensor, void* closure) {
  PyObject* gradient = stock_gradient(tensor, closure);
  if (gradient == nullptr || !IsTensor(gradient)) return gradient;
  ContainAll(Part::kOrigins, [&] {
    const int meaning = StandsInFor(PlaceOf(tensor));
    if (meaning == kAnyGpu) MarkAsStandIn(PlaceOf(gradient), StandIn::kLikely);
    if (meaning > 0)
      MarkAsStandIn(PlaceOf(gradient), Device{Device::kCuda, static_cast<int8_t>(meaning)});
  });
  return gradient;
}

// Not before the first stand-in, so that a correct program does not pay for it.
void HookProperties() {
  if (stock_device != nullptr) return;
  stock_device = std::exchange(TensorProperty("device")->get, LendDevice);
  stock_gradient = std::exchange(TensorProperty("grad")->get, MarkGradient);
}

// torch itself selects and restores real GPUs, so the first may be stale and the second lasts.
int selected_absent_gpu = kItself;
bool absent_gpu_was_selected = false;

// Whether the call's results go to the current GPU, whichever that is.
bool UsesCurrentGpu(const Call& call) {
  bool uses = true;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    uses &= !DeviceOf(tensor).is_cuda();
  });
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (Py_IS_TYPE(argument, torch.device) || PyUnicode_Check(argument))
      uses &= !absl::StartsWith(Utf8(py::str(argument)), "cuda:");
    if (PyLong_CheckExact(argument))
      uses &= !call.hook().copies &&
              (position.keyword == nullptr || Utf8(position.keyword) != "device");
  });
  return uses;
}

bool NamesOtherGpu(PyObject* argument, int absent) {
  const int index =
      PyLong_CheckExact(argument) ? py::cast<int>(argument) : int{ParseDevice(argument).index};
  return index >= 0 ? index != absent : !absent_gpu_was_selected;
}

void InheritAbsentGpu(const Call& call, PyObject* result) {
  int absent = kItself;
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    absent = std::max(absent, MeaningOf(argument));
  });
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    absent = std::max(absent, MeaningOf(tensor));
  });
  if (absent == kItself && selected_absent_gpu != kItself && UsesCurrentGpu(call))
    absent = selected_absent_gpu;
  if (absent == kItself) return;
  PyObject* source = FirstTensorArgument(call);
  if (call.hook().copies && source != nullptr && MeaningOf(source) == absent &&
      AsksForRealDevice(call, source))
    return;
  ForEachTensor<1>(result, [&](PyObject* tensor) {
    const Place place = PlaceOf(tensor);
    bool is_new = place.device.is_cuda() && !IsStandIn(place);
    ForEachOperand(call, [&](PyObject* operand, Call::Position /*position*/) {
      is_new &= PlaceOf(operand).storage != place.storage;
    });
    if (is_new) MarkAsStandIn(place, Device{Device::kCuda, static_cast<int8_t>(absent)});
  });
}

}  // namespace

void MarkAsStandIn(const Place& place, StandIn certainty) {
  if (!place.device.is_cpu() || place.storage == nullptr) return;
  StandIn& known = OriginFor(place).aliasing.stand_in;
  known = std::max(known, certainty);
  HookProperties();
}

void MarkAsStandIn(const Place& place, Device absent) {
  if (!place.device.is_cuda() || place.storage == nullptr) return;
  OriginFor(place).absent_gpu = absent.index;
  HookProperties();
  SetInterest(kStandIns, Interest::kEveryCall);
}

void SelectAbsentGpu(int index) {
  selected_absent_gpu = index;
  absent_gpu_was_selected = true;
  SetInterest(kStandIns, Interest::kEveryCall);
}

void SelectRealGpu() { selected_absent_gpu = kItself; }

bool IsStandIn(const Place& place) {
  return stock_device != nullptr && StandsInFor(place) != kItself;
}

void ClearStandIn(const Place& place) {
  if (Origin* origin = FindOrigin(place)) {
    origin->aliasing.stand_in = StandIn::kNo;
    origin->absent_gpu = -1;
  }
}

bool AsksForRealDevice(const Call& call, PyObject* source) {
  const absl::string_view name = call.hook().name;
  const int meaning = StandsInFor(PlaceOf(source));
  const bool on_gpu = meaning > 0;
  if (name == "cpu" || (on_gpu && name == "type")) return !on_gpu;
  bool asks = name == "cuda" && !absent_gpu_was_selected;
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    if (argument == source) return;
    if (meaning != kItself && MeaningOf(argument) == meaning) {
      asks = false;
    } else if (IsTensor(argument) || PyType_Check(argument)) {
      asks = true;
    } else if (Py_IS_TYPE(argument, torch.device) || PyUnicode_Check(argument) ||
               (on_gpu && PyLong_CheckExact(argument))) {
      asks = !on_gpu || NamesOtherGpu(argument, meaning);
    }
  });
  return asks;
}

constexpr Observer kStandIns = {.after_call = [](const Call& call, PyObject* result) {
  return ContainOrRaise(Part::kOrigins, [&] { InheritAbsentGpu(call, result); });
}};

}  // namespace devguard
