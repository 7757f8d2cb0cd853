// The part of _native through which adapters for other libraries reach the policy and the ledger.
// None of it needs torch.
#include <pybind11/stl.h>

#include "bindings/cpython/trampolines.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/tensors.h"
#include "bindings/guard/transfer_feed.h"
#include "bindings/module/parts.h"
#include "cupti_hooks/subscription.h"
#include "guard/import_slots/unseen_calls.h"

namespace devguard {
namespace {

Explanation AskAdapter(const Stack& stack, py::handle explain) {
  return FindCure("adapter", stack, [&] { return py::dict("explain"_a = explain); }).explanation;
}

// `refuse` makes the library's own call, or raises its error. `attempt` is None without a repair.
py::object RespondForAdapter(const std::string& rule, py::handle error_type, py::handle refuse,
                             py::handle explain, py::handle attempt, const std::string& outcome,
                             int64_t bytes, const std::string& obstacle) {
  const auto refusal = [&] { return PyObject_CallNoArgs(refuse.ptr()); };
  const Rule parsed = Value(ParseRule(rule));
  return Checked(SlowPath(
      [&] {
        Incident incident(parsed, error_type.ptr());
        // Probing for libraries is common, and explaining a missing one takes a while.
        if (attempt.is_none() && incident.handled()) return refusal();
        if (attempt.is_none())
          incident.Obstruct(obstacle == "write" ? Obstacle::kWrittenCopy : Obstacle::kNoRepair);
        return incident.Resolve(refusal, [&] { return AskAdapter(incident.stack(), explain); },
                                {[&] { return attempt(); }, outcome, bytes});
      },
      refusal));
}

void FlagForAdapter(const std::string& rule, py::handle explain) {
  const Rule parsed = Value(ParseRule(rule));
  const auto nothing = [] { return Py_NewRef(Py_None); };
  Checked(SlowPath(
      [&] {
        Incident incident(parsed, CurrentCallerWithGil().expression);
        incident.Flag("", [&] { return AskAdapter(incident.stack(), explain); });
        return nothing();
      },
      nothing));
}

// The adapter is called as rescue(error, self, arguments, keywords), and returns or raises.
PyObject* RescueFailure(const Call& call) {
  const Hook& hook = call.hook();
  PyObject* result = hook.inner != nullptr ? hook.inner(call) : call.Run();
  if (result != nullptr || PyErr_ExceptionMatches(PyExc_TypeError) == 0 || InsideGuard::Active())
    return result;
  const Error error = Error::Take();
  if (error.has_notes()) return error.Restore();
  try {
    py::list arguments;
    py::dict keywords;
    call.ForEachArgument([&](PyObject* argument, Call::Position position) {
      if (position.keyword != nullptr)
        keywords[position.keyword] = py::handle(argument);
      else if (position.index != Call::Position::kSelf)
        arguments.append(py::handle(argument));
    });
    return py::handle(hook.rescue)(error.value(),
                                   py::handle(call.self() != nullptr ? call.self() : Py_None),
                                   arguments, keywords)
        .release()
        .ptr();
  } catch (py::error_already_set& failure) {
    failure.restore();
    return nullptr;
  }
}

Hook& HookCallsOf(py::handle type, Interceptor interceptor) {
  const SlotFinder slot = [](PyTypeObject* owner) {
    return reinterpret_cast<void**>(&owner->tp_call);
  };
  auto* as_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  as_type->tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;  // That would go past the slot.
  return HookSlot(as_type, slot, Hook::kTupleAndDict, "__call__", interceptor);
}

// `target` is a builtin, or a type whose instances are called.
void OnTypeError(py::handle target, py::handle rescue) {
  PyMethodDef* definition = DefinitionOf(target.ptr());
  if (definition == nullptr && !PyType_Check(target.ptr()))
    throw py::type_error("only C functions can be hooked");
  Hook& hook = definition != nullptr
                   ? HookDefinition(*definition, definition->ml_name, RescueFailure)
                   : HookCallsOf(target, RescueFailure);
  if (hook.interceptor != RescueFailure)
    hook.inner = std::exchange(hook.interceptor, RescueFailure);
  hook.only_on_failure |= hook.inner == nullptr;
  hook.rescue = rescue.inc_ref().ptr();
}

// A call of a compiled JAX function uploads its numpy arguments, from a thread of JAX's own.
PyObject* ExpectUploads(const Call& call) {
  for (PyObject* argument : call.positional()) {
    if (!IsNumpyArray(argument)) continue;
    ContainAll(Part::kTransfers,
               [&] { ExpectCopy(true, py::handle(argument).attr("nbytes").cast<int64_t>()); });
  }
  return call.Run();
}

}  // namespace

void BindAdapters(py::module_& module) {
  module.def("respond", RespondForAdapter);
  module.def("flag", FlagForAdapter);
  module.def("on_type_error", OnTypeError);
  module.def("expect_uploads_of", [](py::handle type) { HookCallsOf(type, ExpectUploads); });
  module.def("expect_copy", ExpectCopy);
  module.def("cuda_has_started", LibraryHasStartedCuda);
  module.def("matters_to_ledger", [](const std::string& name) { return MattersToLedger(name); });
  module.def("note_library_beyond_slots", NoteLibraryBeyondSlots);
  module.def("yield_cupti", YieldCupti);
  module.def("take_cupti_back", TakeCuptiBack);
  module.def("leave_cupti_for_good", LeaveCuptiForGood);
  module.def("used_cupti_path", [] { return py::bytes(UsedCuptiPath()); });
  module.def("become_worker", [](const std::string& name, const std::string& gpu,
                                 py::handle task_name, py::handle on_finding) {
    Process role = Runtime::Get().role();
    role.worker = name;
    role.gpu = gpu;
    Runtime::Get().SetRole(role);
    Incident::Listen(task_name, on_finding);
  });
}

}  // namespace devguard
