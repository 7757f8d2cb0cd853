// What pytest and notebooks need to sum up a test run or a cell.
#ifndef DEVGUARD_BINDINGS_MODULE_SUMMARY_MODULE_H_
#define DEVGUARD_BINDINGS_MODULE_SUMMARY_MODULE_H_

#include <pybind11/pybind11.h>

namespace devguard {

void BindSummaries(pybind11::module_& module);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_SUMMARY_MODULE_H_
