// A run in strict mode does not end with status 0 after a fault, or if it was not checked.
#ifndef DEVGUARD_GUARD_PROCESS_STRICT_EXIT_H_
#define DEVGUARD_GUARD_PROCESS_STRICT_EXIT_H_

namespace devguard {

// For an exit that runs exit handlers.
void WatchStrictExit();

// For _exit(0), which runs none. If the run has to fail, prints why and returns true.
// `in_open_scopes` counts the swallowed errors of strict scopes that will now never end.
bool FailsAtAbruptExit(int in_open_scopes);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_STRICT_EXIT_H_
