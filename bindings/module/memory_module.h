// What devguard.memory() asks of the C++ layer.
#ifndef DEVGUARD_BINDINGS_MODULE_MEMORY_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_MEMORY_MODULE_H_

#include "bindings/cpython/python_error.h"

namespace devguard {

void BindMemory(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_MEMORY_MODULE_H_
