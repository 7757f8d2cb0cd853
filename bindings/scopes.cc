#include "bindings/scopes.h"

#include <list>

#include "bindings/trampolines.h"

namespace devguard {
namespace {

struct BackwardPass {
  SpotId spot;
  Scope scope;
};

// Autograd does not say which pass a task belongs to, so its threads borrow from the latest.
std::list<BackwardPass>& RunningPasses() {
  static auto* const passes = new std::list<BackwardPass>;
  return *passes;
}

bool OnAutogradThread() {
  return py::module_::import("torch._C").attr("_current_graph_task_id")().cast<int>() != -1;
}

}  // namespace

py::handle ScopeVariable() {
  static PyObject* const variable = PyContextVar_New("devguard.scope", nullptr);
  return variable;
}

Scope CurrentScope() {
  py::object scope;
  if (PyContextVar_Get(ScopeVariable().ptr(), nullptr, &scope.ptr()) != 0) throw py::error_already_set();
  if (scope) return scope.cast<Scope>();
  return !RunningPasses().empty() && OnAutogradThread() ? RunningPasses().back().scope : Scope{};
}

PyObject* GuardBackward(const Call& call) {
  std::list<BackwardPass>& passes = RunningPasses();
  auto pass = passes.end();
  Contain(Part::kGuard, [&] { pass = passes.insert(passes.end(), {CurrentSpot(), CurrentScope()}); });
  if (pass == passes.end()) return call.Run();
  SetBorrowedSpot(pass->spot);
  PyObject* result = call.Run();
  passes.erase(pass);
  SetBorrowedSpot(passes.empty() ? kNowhere : passes.back().spot);
  return result;
}

}  // namespace devguard
