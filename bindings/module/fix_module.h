// The part of _native that `devguard fix` uses.
#ifndef DEVGUARD_BINDINGS_MODULE_FIX_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_FIX_MODULE_H_

#include "bindings/cpython/python_error.h"

namespace devguard {

void BindFix(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_FIX_MODULE_H_
