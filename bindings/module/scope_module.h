// The part of _devguard._native behind strict(), allow() and budget().
#ifndef DEVGUARD_BINDINGS_MODULE_SCOPE_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_SCOPE_MODULE_H_

#include "bindings/guard/containment.h"

namespace devguard {

void BindScopes(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_SCOPE_MODULE_H_
