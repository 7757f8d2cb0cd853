// What `with devguard.strict()` and `with devguard.allow()` have set. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_SCOPES_H_
#define DEVGUARD_BINDINGS_SCOPES_H_

#include <memory>
#include <string>
#include <vector>

#include "bindings/python_layer.h"
#include "guard/core/rules.h"

namespace devguard {

struct Scope {
  RuleSet allowed;
  // Set inside a strict scope: the findings that it has raised.
  std::shared_ptr<std::vector<std::string>> raised;

  Mode mode() const { return raised ? Mode::kStrict : Runtime::Get().options().mode; }
};

// The contextvars.ContextVar that holds the current Scope.
py::handle ScopeVariable();

// For Python to change and enter. Until the first call, nobody needs to look for one.
Scope NewScope();

inline bool scopes_exist = false;
Scope LookUpScope();
[[gnu::always_inline]] inline Scope CurrentScope() {
  return scopes_exist ? LookUpScope() : Scope{};
}

// What autograd's threads use while a backward pass runs. Null when none does.
inline const Scope* lent_scope = nullptr;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_SCOPES_H_
