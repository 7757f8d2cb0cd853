// The table of observers.
#ifndef DEVGUARD_BINDINGS_MODULE_OBSERVER_TABLE_H_
#define DEVGUARD_BINDINGS_MODULE_OBSERVER_TABLE_H_

#include "bindings/guard/observers.h"

namespace devguard {

// In the order in which they are notified.
absl::Span<const Observer* const> ObserverTable();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_OBSERVER_TABLE_H_
