// The part of _native through which adapters for other libraries reach the policy and the ledger.
// None of it needs torch.
#ifndef DEVGUARD_BINDINGS_MODULE_ADAPTER_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_ADAPTER_MODULE_H_

#include "bindings/guard/containment.h"

namespace devguard {

void BindAdapters(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_ADAPTER_MODULE_H_
