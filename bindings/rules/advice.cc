// Tells the advice rules in guard/advice what only Python's side can see: the tensors behind a
// copy, the time that it took to build them, and what kind of index it has. Needs the GIL.
#include "absl/strings/str_replace.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"
#include "bindings/repair/operators.h"
#include "guard/process/snapshot.h"

namespace devguard {

extern const Observer kAdvice;

namespace {

[[gnu::hot]] void ShowToAdviceRules(const TensorCopy& copy) {
  // A copy that torch's own Python or a dispatch mode has made is booked on another expression.
  if (copy.caller.through_library || copy.call.expression != copy.caller.expression) return;
  const auto is_pinned = [&] { return torch.api.is_pinned(copy.host.data); };
  const bool worth_timing = RecordTensorCopy({copy.call.event, copy.host, copy.lineage, is_pinned},
                                             copy.caller, CurrentScope().allowed);
  if (worth_timing && Runtime::Get().timeline() != nullptr)
    SetInterest(kAdvice, Interest::kEveryCall);
}

bool StartBuildTimer(Call& call) {
  if (Runtime::Get().timeline() == nullptr) SetInterest(kAdvice, Interest::kNothing);
  call.begin_ns = NowNs();
  return true;
}

// A CPU tensor or a numpy array of positions. A mask makes the host wait wherever it lives.
// An array of 16-bit positions does not count, since it could not index as a tensor.
[[gnu::noinline]] bool IsHostIndex(PyObject* index) {
  if (IsTensor(index)) {
    const Place place = PlaceOf(index);
    return place.device.is_cpu() && place.element_bytes > 1 &&
           torch.api.describe(Unwrap(index)).dims > 0;
  }
  if (!IsNumpyArray(index)) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(index, &view, PyBUF_STRIDES) != 0) return PyErr_Clear(), false;
  const bool has_positions = view.itemsize > 2 && view.ndim > 0;
  PyBuffer_Release(&view);
  return has_positions;
}

// As ExpressionCosts::host_index_places. Numbers and slices are ruled out without a call.
[[gnu::always_inline]] inline uint32_t HostIndexPlaces(PyObject* key) {
  const auto is_host_index = [](PyObject* index) {
    return Py_TYPE(index)->tp_as_mapping != nullptr && IsHostIndex(index);
  };
  if (!PyTuple_Check(key)) return is_host_index(key) ? 1 : 0;
  constexpr Py_ssize_t kMaxItems = 31;
  uint32_t places = 0;
  for (Py_ssize_t i = 0; i < std::min(PyTuple_GET_SIZE(key), kMaxItems); ++i)
    places |= is_host_index(PyTuple_GET_ITEM(key, i)) ? 2U << i : 0;
  return places;
}

[[gnu::noinline]] void CountHostIndex(const Call& call, uint32_t places) {
  if (!DeviceOf(call.self()).is_cuda()) return;
  ContainAll(Part::kOrigins, [&] {
    const Caller caller = CurrentCallerWithGil();
    if (!caller.direct || Has(CurrentScope().allowed, Rule::kRepeatedUpload)) return;
    Runtime::Get().ledger().Update(caller.expression, [&](Ledger::Row& row) {
      ++row.habits.host_indices;
      row.host_index_places = places;
    });
  });
}

[[gnu::hot]] PyObject* GuardSubscript(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (const uint32_t places = result != nullptr ? HostIndexPlaces(call.positional().front()) : 0)
    CountHostIndex(call, places);
  return result;
}

// The hint for a mask depends on its shape, which the source does not show.
[[gnu::hot]] PyObject* GuardIndexing(const Call& call) {
  PyObject* result = GuardSubscript(call);
  PyObject* key = call.positional().front();
  if (result == nullptr || !IsTensor(key) || PlaceOf(key).element_bytes != 1) return result;
  if (!PlaceOf(key).device.is_cuda()) return result;
  const bool partial =
      torch.api.describe(Unwrap(key)).dims != torch.api.describe(Unwrap(call.self())).dims;
  ContainAll(Part::kOrigins, [&] {
    Runtime::Get().ledger().Update(CurrentCallerWithGil().expression, [&](Ledger::Row& row) {
      ++row.habits.masks;
      row.habits.partial_masks += partial ? 1 : 0;
    });
  });
  return result;
}

void HookIndexing() {
  const SlotFinder subscript = [](PyTypeObject* type) {
    return reinterpret_cast<void**>(&type->tp_as_mapping->mp_subscript);
  };
  Hook& reader = HookSlot(torch.tensor_base, subscript, Hook::kOne, "__getitem__", GuardIndexing);
  reader.access = Hook::kReads;
  reader.is_subscript = true;
  const SlotFinder assignment = [](PyTypeObject* type) {
    return reinterpret_cast<void**>(&type->tp_as_mapping->mp_ass_subscript);
  };
  HookSlot(torch.tensor_base, assignment, Hook::kSetItem, "__setitem__", GuardSubscript).access =
      Hook::kWrites;
}

py::object FrameOf(const Site* site) {
  if (site == nullptr) return py::none();
  return py::make_tuple(Text(site->file), site->line, Text(site->function));
}

py::dict FactsOf(const Habit& habit) {
  const SiteTable& sites = Runtime::Get().sites();
  const py::dict host_indices;
  if (habit.host_indices != nullptr) {
    for (const auto& [subscript, places] : *habit.host_indices)
      host_indices[SpanOf(subscript)] = places;
  }
  const Site& innermost = sites.SiteOf(sites.expression(habit.expression).innermost);
  return py::dict("site"_a = SpanOf(habit.expression), "cause"_a = SpanOf(habit.cause),
                  "inside"_a = FrameOf(sites.InsideOf(habit.expression)),
                  "innermost"_a = FrameOf(&innermost), "host_indices"_a = host_indices,
                  **py::cast(habit.facts));
}

std::optional<Cure> CureHabit(const Habit& habit) {
  const std::string name = absl::StrReplaceAll(RuleName(habit.rule), {{"-", "_"}});
  try {
    return FindCure(name.c_str(), [&] { return FactsOf(habit); });
  } catch (const Interruption& interruption) {
    // A report is also made at exit, where nothing could take an exception.
    RaiseLater(interruption.error);
    return Cure{};
  }
}

}  // namespace

constexpr Observer kAdvice = {.bind = [](py::module_& /*module*/) { SetCureSource(CureHabit); },
                              .install = HookIndexing,
                              .on_copy = ShowToAdviceRules,
                              .before_call = StartBuildTimer};

}  // namespace devguard
