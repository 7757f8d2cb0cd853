// Leads the import slots of every loaded library to the wrappers. Thread-safe.
#ifndef DEVGUARD_GUARD_IMPORT_SLOTS_PATCHER_H_
#define DEVGUARD_GUARD_IMPORT_SLOTS_PATCHER_H_

#include <string>

namespace devguard {

// Called on any thread, for calls of this library whose copies and syncs no wrapper sees. They
// `recur` if its later calls will go unseen too. Must not throw.
using UnseenCall = void (*)(const char* library, bool recur);
void SetUnseenCallListener(UnseenCall listener);

// Patches the libraries that have been loaded since the last call, which is quick if there is none.
// Returns the file name of one that uses CUDA, or nothing. Does nothing in a forked child.
std::string PatchNewLibraries();

// The file name of the first library that can copy or wait without a wrapper, or nothing.
std::string LibraryBeyondSlots();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_IMPORT_SLOTS_PATCHER_H_
