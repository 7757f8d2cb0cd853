// What module.cc puts together. Each function has a file of its own in this folder.
#ifndef DEVGUARD_BINDINGS_MODULE_PARTS_H_
#define DEVGUARD_BINDINGS_MODULE_PARTS_H_

#include <string>

#include "bindings/guard/observers.h"

namespace devguard {

void BindAdapters(py::module_& module);
void BindFix(py::module_& module);
void BindHistory(py::module_& module);
void BindMemory(py::module_& module);
void BindReports(py::module_& module);
void BindScopes(py::module_& module);
void BindSimulator(py::module_& module);
void BindSummaries(py::module_& module);

// In the order in which they are notified.
absl::Span<const Observer* const> ObserverTable();

// `library` is guard/torch, compiled for the torch that is loaded. Needs the GIL. Throws.
void InstallHooks(const std::string& library);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_PARTS_H_
