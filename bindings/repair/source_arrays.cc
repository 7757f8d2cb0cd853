#include "bindings/repair/source_arrays.h"

#include "bindings/guard/origin_tracking.h"

namespace devguard {
namespace {

// Null unless the tensor has that array's memory, and so keeps it alive.
py::handle SourceArrayOf(PyObject* tensor) {
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  const Origin* origin = FindOrigin(facts.place);
  const bool shares =
      origin != nullptr &&
      origin->aliasing.array_data == static_cast<const char*>(facts.data) - facts.extent.begin;
  return shares ? static_cast<PyObject*>(origin->aliasing.array) : nullptr;
}

py::object WholeArray(py::handle array) {
  py::object base = array.attr("base");
  return IsArrayOrMap(base.ptr()) ? base : py::reinterpret_borrow<py::object>(array);
}

// Whether only its tensor holds the array, and only the array holds its memory.
bool IsOutOfReach(py::handle array) {
  if (!IsArrayOrMap(array.ptr()) || Py_REFCNT(array.ptr()) > 1) return false;
  const py::handle base = py::getattr(array, "base").ptr();  // The array keeps it alive.
  return base.is_none() || IsOutOfReach(base);
}

// By their ids.
py::handle WrittenArrays() {
  static PyObject* arrays = nullptr;
  if (arrays == nullptr)
    arrays = py::module_::import("weakref").attr("WeakValueDictionary")().release().ptr();
  return arrays;
}

py::int_ IdOf(py::handle object) { return {reinterpret_cast<uintptr_t>(object.ptr())}; }

}  // namespace

bool IsBatchOfArray(PyObject* tensor) {
  const py::handle array = SourceArrayOf(tensor);
  if (!array) return false;
  const py::object whole = WholeArray(array);
  if (py::getattr(array, "nbytes") < py::getattr(whole, "nbytes")) return true;
  return !OriginFor(PlaceOf(tensor)).aliasing.wrote_to_array &&
         WrittenArrays().contains(IdOf(whole));
}

bool IsOnProgramsArray(PyObject* tensor) {
  if (!torch.api.sharing(Unwrap(tensor)).is_foreign) return false;
  if (const py::handle array = SourceArrayOf(tensor)) return !IsOutOfReach(array);
  return !py::handle(tensor).attr("is_shared")().cast<bool>();
}

void NoteWriteToArray(PyObject* tensor) {
  const py::handle array = SourceArrayOf(tensor);
  if (!array || std::exchange(OriginFor(PlaceOf(tensor)).aliasing.wrote_to_array, true)) return;
  const py::object whole = WholeArray(array);
  WrittenArrays()[IdOf(whole)] = whole;
}

}  // namespace devguard
