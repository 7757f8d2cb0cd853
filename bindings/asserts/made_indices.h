// Some functions make indices whose range follows from their arguments, as argmax does. Noting it
// spares the check kernel where they are used. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_ASSERTS_MADE_INDICES_H_
#define DEVGUARD_BINDINGS_ASSERTS_MADE_INDICES_H_

namespace devguard {

void HookIndexMakers();

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_MADE_INDICES_H_
