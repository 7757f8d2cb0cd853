// The part of _devguard._native behind strict(), allow() and budget().
#ifndef DEVGUARD_BINDINGS_SCOPE_MODULE_H_
#define DEVGUARD_BINDINGS_SCOPE_MODULE_H_

#include "bindings/python_layer.h"

namespace devguard {

void BindScopes(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_SCOPE_MODULE_H_
