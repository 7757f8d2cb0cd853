// The part of _native that hands out reports and checks budgets.
#ifndef DEVGUARD_BINDINGS_MODULE_REPORT_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_REPORT_MODULE_H_

#include "bindings/guard/containment.h"

namespace devguard {

void BindReports(py::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_REPORT_MODULE_H_
