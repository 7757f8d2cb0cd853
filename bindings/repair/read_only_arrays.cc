#include "bindings/repair/read_only_arrays.h"

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/stand_ins.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

PyTypeObject* array_type = nullptr;

// The memory of each read-only copy, by its start. A tensor that is made from such an array has a
// storage of its own, so only the address shows what it is.
class HostCopies {
 public:
  static HostCopies& Get() {
    static auto* const copies = new HostCopies;
    return *copies;
  }

  void Add(py::handle tensor, ExpressionId expression) {
    if (copies_.size() >= sweep_at_) {
      std::erase_if(copies_, [](const auto& entry) { return entry.second.owner().is_none(); });
      sweep_at_ = 2 * copies_.size() + 64;
    }
    const TensorFacts facts = torch.api.describe(Unwrap(tensor.ptr()));
    const auto begin = reinterpret_cast<uintptr_t>(facts.data);
    const uintptr_t end = begin + (facts.extent.end - facts.extent.begin);
    // Whatever lay in this range has been freed.
    copies_.erase(copies_.lower_bound(begin), copies_.lower_bound(end));
    if (begin < end) copies_.emplace(begin, Copy{end, py::weakref(tensor), expression});
  }

  bool empty() const { return copies_.empty(); }

  ExpressionId Find(const void* data) const {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const auto after = copies_.upper_bound(address);
    if (after == copies_.begin()) return kNowhere;
    const Copy& copy = std::prev(after)->second;
    return address < copy.end && !copy.owner().is_none() ? copy.expression : kNowhere;
  }

 private:
  struct Copy {
    uintptr_t end;
    py::weakref owner;
    ExpressionId expression;
  };

  std::map<uintptr_t, Copy> copies_;
  size_t sweep_at_ = 0;
};

// For the arrays among a call's arguments, of which out= may be a tuple.
ExpressionId CopiedAt(PyObject* object) {
  if (PyTuple_CheckExact(object) && PyTuple_GET_SIZE(object) > 0)
    return CopiedAt(PyTuple_GET_ITEM(object, 0));
  auto owner = py::reinterpret_borrow<py::object>(object);
  while (PyObject_TypeCheck(owner.ptr(), array_type)) owner = owner.attr("base");
  return owner.ptr() != object && IsTensor(owner.ptr()) ? WhereCopied(owner.ptr()) : kNowhere;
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
    return incident.Raise(error, [&] { return ExplainWriteToCopy(incident.stack(), copied); });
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

// Each ufunc has its own pointer to the one function that runs them all.
vectorcallfunc run_ufunc = nullptr;

PyObject* GuardUfunc(PyObject* ufunc, PyObject* const* arguments, size_t count, PyObject* names) {
  PyObject* result = run_ufunc(ufunc, arguments, count, names);
  if (result != nullptr) return result;
  static Hook hook{.name = "ufunc", .convention = Hook::kVectorAndNames};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a Call keeps the words of any convention.
  void* positional = reinterpret_cast<void*>(PyVectorcall_NARGS(count));
  return GuardWrite(
      Call(hook, nullptr, const_cast<PyObject**>(arguments), positional, names).Finished(nullptr));
}

void HookUfuncs(py::handle numpy) {
  auto* type = reinterpret_cast<PyTypeObject*>(py::object(numpy.attr("ufunc")).ptr());
  if (type->tp_vectorcall_offset <= 0) return;
  for (const py::handle member : numpy.attr("__dict__").attr("values")()) {
    if (!Py_IS_TYPE(member.ptr(), type)) continue;
    auto& run = *reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(member.ptr()) +
                                                   type->tp_vectorcall_offset);
    if (run_ufunc == nullptr) run_ufunc = run;
    if (run == run_ufunc) run = GuardUfunc;
  }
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
  HookUfuncs(py::module_::import("numpy"));
}

}  // namespace

py::object CopyToArray(py::handle tensor, bool writable) {
  py::object host = tensor.attr("detach")().attr("to")("cpu", py::arg("copy") = true);
  if (NumpyLacks(torch.api.describe(Unwrap(host.ptr())).dtype_name)) host = host.attr("float")();
  ClearStandIn(PlaceOf(host.ptr()));
  py::object array = host.attr("numpy")();
  if (writable) return array;
  array.attr("setflags")(false);
  const py::object owner = array.attr("base");
  if (IsTensor(owner.ptr())) HostCopies::Get().Add(owner, CurrentCallerWithGil().expression);
  if (array_type == nullptr) HookWrites(py::type::handle_of(array));
  return array;
}

ExpressionId WhereCopied(PyObject* tensor) {
  const HostCopies& copies = HostCopies::Get();
  return copies.empty() ? kNowhere : copies.Find(torch.api.describe(Unwrap(tensor)).data);
}

std::string NoteOnUncaughtWrite(const UncaughtError& uncaught) {
  if (array_type == nullptr || !uncaught.note.empty() ||
      !absl::StrContains(uncaught.text, "read-only"))
    return "";
  for (const py::handle frame : uncaught.frames) {
    for (const py::handle value : frame.attr("locals").attr("values")()) {
      const ExpressionId copied = CopiedAt(value.ptr());
      if (copied == kNowhere) continue;
      const Site& read = Runtime::Get().sites().SiteOf(copied);
      return absl::StrFormat(
          "devguard: %s has made a read-only copy of a GPU tensor. For a copy of your own, call "
          ".cpu().numpy() there.\n  Not migrated: %s.",
          FileAndLine(read.file, read.line), Reason(Obstacle::kWrittenCopy));
    }
  }
  return "";
}

Explanation ExplainWriteToCopy(const Stack& stack, ExpressionId copied) {
  const Site& read = Runtime::Get().sites().SiteOf(copied);
  Explanation explanation = EarlierExplanation(Rule::kHostRead, copied, stack);
  explanation.message = absl::StrFormat(
      "This array is a read-only copy of a GPU tensor, made at %s.\n"
      "The fix gives you a copy of your own. To change the tensor, write to the tensor instead.",
      FileAndLine(read.file, read.line));
  return explanation;
}

}  // namespace devguard
