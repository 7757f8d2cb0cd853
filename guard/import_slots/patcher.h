// Leads the import slots of every loaded library to the wrappers. Thread-safe.
#ifndef DEVGUARD_GUARD_IMPORT_SLOTS_PATCHER_H_
#define DEVGUARD_GUARD_IMPORT_SLOTS_PATCHER_H_

#include <cstdint>
#include <string>

namespace devguard {

enum class Unseen : uint8_t {
  kOnce,
  kRecurring,  // The library's later calls will go unseen too.
  kPerhaps,    // It may copy or wait for itself, but programs do not rely on that.
};

// Called on any thread, for calls of this library whose copies and syncs no wrapper sees. For
// kPerhaps the name is static. Must not throw.
using UnseenCall = void (*)(const char* library, Unseen unseen);
void SetUnseenCallListener(UnseenCall listener);

// Patches the libraries that have been loaded since the last call, which is quick if there is none.
// Returns the file name of one that uses CUDA, or nothing. Does nothing in a forked child.
std::string PatchNewLibraries();

// Whether one that belongs to neither torch nor CUDA can launch kernels.
bool AnyLibraryHasKernels();

// The file name of the first library that can copy or wait without a wrapper, or nothing.
std::string LibraryBeyondSlots();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_IMPORT_SLOTS_PATCHER_H_
