#include "bindings/repair/read_only_arrays.h"

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "bindings/guard/evidence.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/tensors.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

// Origin::placed_by points to this very string if the memory belongs to a read-only copy.
constexpr char kHostCopy[] = "numpy";

PyTypeObject* array_type = nullptr;

ExpressionId CopiedAt(PyObject* object) {
  auto owner = py::reinterpret_borrow<py::object>(object);
  while (PyObject_TypeCheck(owner.ptr(), array_type)) owner = owner.attr("base");
  if (owner.ptr() == object || !IsTensor(owner.ptr())) return kNowhere;
  const Origin* origin = FindOrigin(PlaceOf(owner.ptr()));
  return origin != nullptr && origin->placed_by == kHostCopy ? origin->made : kNowhere;
}

Explanation ExplainWrite(const Stack& stack, ExpressionId copied) {
  const Site& read = Runtime::Get().sites().SiteOf(copied);
  Explanation explanation;
  for (const Finding& finding : Runtime::Get().findings().Snapshot()) {
    if (finding.rule == Rule::kHostRead && finding.site.file == read.file &&
        finding.site.line == read.line) {
      explanation = finding.explanation;
    }
  }
  explanation.source = SourceAtSite(stack);
  explanation.origin = read;
  explanation.message = absl::StrFormat(
      "This array is a read-only copy of a GPU tensor, made at %s.\n"
      "The fix gives you a copy of your own. To change the tensor, write to the tensor instead.",
      FileAndLine(read.file, read.line));
  return explanation;
}

PyObject* GuardWrite(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr || PyErr_ExceptionMatches(PyExc_ValueError) == 0) return result;
  return OnError([&](const Error& error) {
    ExpressionId copied = kNowhere;
    call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
      if (copied == kNowhere) copied = CopiedAt(argument);
    });
    if (copied == kNowhere || !absl::StrContains(error.Text(), "read-only")) return error.Restore();
    Incident incident(Rule::kHostRead, error);
    incident.Obstruct(Obstacle::kWrittenCopy);
    return incident.Raise(error, [&] { return ExplainWrite(incident.stack(), copied); });
  });
}

// ufunc.at() writes to its first argument without looking at the read-only flag.
PyObject* GuardUncheckedWrite(const Call& call) {
  bool is_copy = false;
  ContainAll(Part::kGuard, [&] {
    is_copy = !call.positional().empty() && CopiedAt(call.positional().front()) != kNowhere;
  });
  if (!is_copy) return call.Run();
  PyErr_SetString(PyExc_ValueError, "output array is read-only");
  return GuardWrite(Call(call).Finished(nullptr));
}

template <auto kMember>
void** NumberSlot(PyTypeObject* type) {
  return reinterpret_cast<void**>(&(type->tp_as_number->*kMember));
}

void HookWrites(py::handle type) {
  array_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  HookSlot(
      array_type,
      [](PyTypeObject* t) { return reinterpret_cast<void**>(&t->tp_as_mapping->mp_ass_subscript); },
      Hook::kSetItem, "__setitem__", GuardWrite);
  using Number = PyNumberMethods;
  for (const SlotFinder slot :
       {NumberSlot<&Number::nb_inplace_add>, NumberSlot<&Number::nb_inplace_subtract>,
        NumberSlot<&Number::nb_inplace_multiply>, NumberSlot<&Number::nb_inplace_true_divide>,
        NumberSlot<&Number::nb_inplace_floor_divide>, NumberSlot<&Number::nb_inplace_remainder>,
        NumberSlot<&Number::nb_inplace_power>, NumberSlot<&Number::nb_inplace_and>,
        NumberSlot<&Number::nb_inplace_or>, NumberSlot<&Number::nb_inplace_xor>}) {
    HookSlot(array_type, slot, Hook::kOne, "in-place operator", GuardWrite);
  }
  for (const char* method : {"fill", "sort", "partition", "put"})
    HookIfPresent(type.ptr(), method, GuardWrite);
  HookIfPresent(py::module_::import("numpy").attr("ufunc").ptr(), "at", GuardUncheckedWrite);
  for (const char* function : {"copyto", "putmask"})
    HookIfPresent(py::module_::import("numpy").ptr(), function, GuardWrite);
}

}  // namespace

void MakeReadOnly(py::handle array) {
  array.attr("setflags")(false);
  const py::object base = array.attr("base");
  if (Origin* origin = IsTensor(base.ptr()) ? FindOrigin(PlaceOf(base.ptr())) : nullptr) {
    origin->placed_by = kHostCopy;
  }
  if (array_type == nullptr) HookWrites(py::type::handle_of(array));
}

}  // namespace devguard
