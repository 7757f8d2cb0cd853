// What the name of one of torch's functions says about it.
#ifndef DEVGUARD_BINDINGS_GUARD_OPERATOR_NAMES_H_
#define DEVGUARD_BINDINGS_GUARD_OPERATOR_NAMES_H_

#include "absl/strings/string_view.h"
#include "bindings/cpython/trampolines.h"

namespace devguard {

void DescribeOperator(absl::string_view name, Hook& hook);

Hook::Access AccessOf(absl::string_view name);

// Whether the call writes to the argument in this position, going by its name.
bool IsWritten(const Call& call, Call::Position position);

// These take one tensor and return none, so they can neither mix devices nor have an origin.
bool NeedsNoHook(absl::string_view name);

// Hooks .item() and its kin after all, for an observer that has to see every read. Throws.
void HookValueReaders();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_OPERATOR_NAMES_H_
