#include "bindings/scopes.h"

namespace devguard {
namespace {

bool OnAutogradThread() {
  return py::module_::import("torch._C").attr("_current_graph_task_id")().cast<int>() != -1;
}

}  // namespace

py::handle ScopeVariable() {
  static PyObject* const variable = PyContextVar_New("devguard.scope", nullptr);
  return variable;
}

Scope NewScope() {
  scopes_exist = true;
  return LookUpScope();
}

Scope LookUpScope() {
  py::object scope;
  if (PyContextVar_Get(ScopeVariable().ptr(), nullptr, &scope.ptr()) != 0)
    throw py::error_already_set();
  if (scope) return scope.cast<Scope>();
  return lent_scope != nullptr && OnAutogradThread() ? *lent_scope : Scope{};
}

}  // namespace devguard
