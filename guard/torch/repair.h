// Runs a refused operator with its operands moved. The fallback's dispatch key is in no tensor
// and, outside a retry, in no thread, so correct code never reaches it.
#ifndef DEVGUARD_GUARD_TORCH_REPAIR_H_
#define DEVGUARD_GUARD_TORCH_REPAIR_H_

#include "guard/abi/torch_api.h"

namespace devguard {

void RegisterRepairFallback();
bool IsRandomOperator(const char* name);
Planner* Intercept(Planner* planner);
void RunIntercepted(Planner* planner, void (*work)(void* data), void* data);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_REPAIR_H_
