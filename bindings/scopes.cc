#include "bindings/scopes.h"

namespace devguard {
namespace {

const Scope* lent_scope = nullptr;

bool OnAutogradThread() {
  return py::module_::import("torch._C").attr("_current_graph_task_id")().cast<int>() != -1;
}

}  // namespace

py::handle ScopeVariable() {
  static PyObject* const variable = PyContextVar_New("devguard.scope", nullptr);
  return variable;
}

[[gnu::hot]] Scope CurrentScope() {
  py::object scope;
  if (PyContextVar_Get(ScopeVariable().ptr(), nullptr, &scope.ptr()) != 0)
    throw py::error_already_set();
  if (scope) return scope.cast<Scope>();
  return lent_scope != nullptr && OnAutogradThread() ? *lent_scope : Scope{};
}

void LendScope(const Scope* scope) { lent_scope = scope; }

}  // namespace devguard
