#include "bindings/repair/device_answers.h"

#include "absl/strings/str_cat.h"
#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/meant_devices.h"

namespace devguard {
namespace {

PyObject* first_gpu = nullptr;

// A container of tensors, such as PackedSequence, asks in these on behalf of its caller.
bool PassesQuestionOn(const Frame& frame) {
  const std::string name = Utf8(reinterpret_cast<PyCodeObject*>(frame.code())->co_name);
  return name == "is_cuda" || name == "is_cpu" || name == "cpu";
}

bool ProgramAsks() {
  if (InsideGuard::Active()) return false;
  bool asks = false;
  ContainAll(Part::kOrigins, [&] {
    for (Frame frame = Frame::Innermost(); frame.address() != nullptr; frame = frame.caller()) {
      asks = frame.kind() == CodeKind::kUser;
      if (asks || !PassesQuestionOn(frame)) return;
    }
  });
  return asks;
}

// Only a look at a lent device shows cuda:0.
PyObject* AsSeen(PyObject* device) {
  return MeaningOfDevice(device) && SeemsOnGpu(device) ? first_gpu : device;
}

// Each use has a lambda of its own, and so its own `stock`.
template <typename Answer, typename... Arguments>
void Divert(PyObject* (*&slot)(Arguments...), Answer /*answer*/) {
  static const auto stock = slot;
  slot = [](Arguments... arguments) -> PyObject* {
    try {
      return Answer{}(stock, arguments...);
    } catch (py::error_already_set& error) {
      error.restore();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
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

void HookTensorProperties() {
  Divert(TensorProperty("device")->get, [](getter stock, PyObject* tensor, void* closure) {
    const Meant meant = MeantDevice(tensor);
    return meant == Meant::kCpu ? stock(tensor, closure) : Py_NewRef(LentDevice(meant));
  });
  Divert(TensorProperty("is_cuda")->get, [](getter stock, PyObject* tensor, void* closure) {
    return SeemsOnGpu(tensor) ? Py_NewRef(Py_True) : stock(tensor, closure);
  });
  Divert(TensorProperty("is_cpu")->get, [](getter stock, PyObject* tensor, void* closure) {
    return SeemsOnGpu(tensor) ? Py_NewRef(Py_False) : stock(tensor, closure);
  });
  Divert(TensorProperty("grad")->get, [](getter stock, PyObject* tensor, void* closure) {
    py::object gradient = Checked(stock(tensor, closure));
    if (IsTensor(gradient.ptr())) NoteDevice(MemoryOf(gradient.ptr()), MeantDevice(tensor));
    return gradient.release().ptr();
  });
}

void HookDeviceObjects() {
  Divert(DeviceProperty("type"),
         [](getter stock, PyObject* self, void* closure) { return stock(AsSeen(self), closure); });
  Divert(DeviceProperty("index"),
         [](getter stock, PyObject* self, void* closure) { return stock(AsSeen(self), closure); });
  Divert(torch.device->tp_str, [](reprfunc stock, PyObject* self) { return stock(AsSeen(self)); });
  Divert(torch.device->tp_repr, [](reprfunc stock, PyObject* self) { return stock(AsSeen(self)); });
  Divert(torch.device->tp_richcompare, [](richcmpfunc stock, PyObject* a, PyObject* b, int op) {
    return stock(AsSeen(a), AsSeen(b), op);
  });
  Divert(torch.device->tp_new, [](newfunc stock, PyTypeObject* type, PyObject* arguments,
                                  PyObject* keywords) {
    const bool is_lent = keywords == nullptr && PyTuple_GET_SIZE(arguments) == 1 &&
                         MeaningOfDevice(PyTuple_GET_ITEM(arguments, 0));
    return is_lent ? Py_NewRef(PyTuple_GET_ITEM(arguments, 0)) : stock(type, arguments, keywords);
  });
}

}  // namespace

bool SeemsOnGpu(PyObject* tensor_or_device) {
  const Meant meant = IsTensor(tensor_or_device)
                          ? MeantDevice(tensor_or_device)
                          : MeaningOfDevice(tensor_or_device).value_or(Meant::kCpu);
  if (meant == Meant::kCpu || !ProgramAsks()) return false;
  if (meant == Meant::kUnknown) RefuseUnknownDevice("asks for the device of a tensor");
  return true;
}

void RefuseUnknownDevice(absl::string_view what) {
  constexpr absl::string_view kWhy =
      ". The CPU stands in for a missing GPU, and devguard has not seen which of the two this "
      "tensor was meant for. Write x = x.cuda() or x = x.cpu() where it is made or loaded, or use "
      "`devguard run --simulate 1`.";
  py::set_error(python.device_error(),
                Text(absl::StrCat("devguard has refused a line that ", what, kWhy)));
  throw py::error_already_set();
}

void HookDeviceQuestions() {
  const InsideGuard inside;
  first_gpu = TorchModule().attr("device")("cuda:0").release().ptr();
  HookTensorProperties();
  HookDeviceObjects();
  // bindings/rules/no_gpu.cc answers these.
  const Interceptor run = [](const Call& call) { return call.Run(); };
  HookRequired(TensorBaseType(), "get_device", run);
  HookRequired(TorchModule(), "get_device", run);
  HookRequired(TorchModule().attr("_C").attr("_nn"), "_parse_to", run);
  HookRequired(py::type::handle_of(TorchModule().attr("FloatTensor")), "__instancecheck__", run);
}

}  // namespace devguard
