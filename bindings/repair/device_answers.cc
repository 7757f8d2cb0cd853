#include "bindings/repair/device_answers.h"

#include "absl/strings/str_cat.h"
#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/stand_ins.h"

namespace devguard {
namespace {

thread_local bool is_lending = false;  // stand_ins.cc compares devices beneath the program's frame.

bool ProgramAsks() {
  if (is_lending || InsideGuard::Active()) return false;
  const Frame caller = Frame::Innermost();
  bool asks = false;
  ContainAll(Part::kOrigins,
             [&] { asks = caller.address() != nullptr && caller.kind() == CodeKind::kUser; });
  return asks;
}

// A stand-in's .device stays the CPU to whatever it is passed to. Only a look at it shows cuda:0.
PyObject* lent_device = nullptr;
PyObject* first_gpu = nullptr;

PyObject* AsSeen(PyObject* device) {
  return device == lent_device && ProgramAsks() ? first_gpu : device;
}

// Each use has a lambda of its own, and so its own `stock`.
template <typename Answer, typename... Arguments>
void Divert(PyObject* (*&slot)(Arguments...), Answer /*answer*/) {
  static const auto stock = slot;
  slot = [](Arguments... arguments) { return Answer{}(stock, arguments...); };
}

// torch's table of these is read-only, so the property gets a copy of its row.
getter& DeviceProperty(const char* name) {
  const py::object property = TorchModule().attr("device").attr(name);
  if (!Py_IS_TYPE(property.ptr(), &PyGetSetDescr_Type))
    throw std::runtime_error(absl::StrCat("device.", name, " is not a C property in this torch"));
  PyGetSetDef*& row = reinterpret_cast<PyGetSetDescrObject*>(property.ptr())->d_getset;
  row = new PyGetSetDef(*row);
  return row->get;
}

// isinstance(x, torch.cuda.FloatTensor) goes by x.type().
PyObject* CheckLegacyType(const Call& call) {
  PyObject* tensor = call.positional().front();
  if (!SeemsOnGpu(tensor)) return call.Run();
  const py::handle type = call.self();
  const py::str name = py::str("{0.__module__}.{0.__name__}").format(type);
  return PyBool_FromLong(name.equal(py::handle(tensor).attr("type")()));
}

}  // namespace

bool SeemsOnGpu(PyObject* object) {
  return IsTensor(object) && IsStandIn(PlaceOf(object)) && ProgramAsks();
}

PyObject* LentDevice() { return lent_device; }

void HookDeviceQuestions() {
  if (first_gpu != nullptr) return;
  const InsideGuard inside;
  first_gpu = TorchModule().attr("device")("cuda:0").release().ptr();
  Divert(TensorProperty("device")->get, [](getter stock, PyObject* tensor, void* closure) {
    const bool was_lending = std::exchange(is_lending, true);
    PyObject* device = stock(tensor, closure);
    is_lending = was_lending;
    if (device != nullptr && device != lent_device && IsStandIn(PlaceOf(tensor)))
      Py_XSETREF(lent_device, Py_NewRef(device));
    return device;
  });
  Divert(TensorProperty("is_cuda")->get, [](getter stock, PyObject* tensor, void* closure) {
    return SeemsOnGpu(tensor) ? Py_NewRef(Py_True) : stock(tensor, closure);
  });
  Divert(TensorProperty("is_cpu")->get, [](getter stock, PyObject* tensor, void* closure) {
    return SeemsOnGpu(tensor) ? Py_NewRef(Py_False) : stock(tensor, closure);
  });
  Divert(DeviceProperty("type"),
         [](getter stock, PyObject* self, void* closure) { return stock(AsSeen(self), closure); });
  Divert(DeviceProperty("index"),
         [](getter stock, PyObject* self, void* closure) { return stock(AsSeen(self), closure); });
  Divert(torch.device->tp_str, [](reprfunc stock, PyObject* self) { return stock(AsSeen(self)); });
  Divert(torch.device->tp_repr, [](reprfunc stock, PyObject* self) { return stock(AsSeen(self)); });
  Divert(torch.device->tp_richcompare, [](richcmpfunc stock, PyObject* a, PyObject* b, int op) {
    return stock(AsSeen(a), AsSeen(b), op);
  });
  Divert(torch.device->tp_new,
         [](newfunc stock, PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
           const bool is_lent = keywords == nullptr && PyTuple_GET_SIZE(arguments) == 1 &&
                                PyTuple_GET_ITEM(arguments, 0) == lent_device;
           return is_lent ? Py_NewRef(lent_device) : stock(type, arguments, keywords);
         });
  // bindings/rules/no_gpu.cc answers these.
  const Interceptor run = [](const Call& call) { return call.Run(); };
  HookRequired(TensorBaseType(), "get_device", run);
  HookRequired(TorchModule(), "get_device", run);
  HookRequired(TorchModule().attr("_C").attr("_nn"), "_parse_to", run);
  HookRequired(py::type::handle_of(TorchModule().attr("FloatTensor")), "__instancecheck__",
               CheckLegacyType);
}

}  // namespace devguard
