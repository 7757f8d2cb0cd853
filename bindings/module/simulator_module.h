// What the simulator's Python half needs from the native module.
#ifndef DEVGUARD_BINDINGS_MODULE_SIMULATOR_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_SIMULATOR_MODULE_H_

#include "bindings/cpython/python_error.h"

namespace devguard {

void BindSimulator(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_SIMULATOR_MODULE_H_
